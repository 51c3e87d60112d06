"""Read a request's facts from the `Request` that the scheduler is given."""

from typing import Any
from zlib import crc32

from vllm.sampling_params import RequestOutputKind

from conformance.errors import Unsupported
from conformance.observation.facts import CUMULATIVE, DELTA, FINAL, RequestFacts

OUTPUT_KINDS = {
    RequestOutputKind.CUMULATIVE: CUMULATIVE,
    RequestOutputKind.DELTA: DELTA,
    RequestOutputKind.FINAL_ONLY: FINAL,
}


def facts_of(request: Any) -> RequestFacts:
    """As of a client's only child, under the engine's ID."""
    params = request.sampling_params
    is_text = not request.mm_features and request.prompt_embeds is None
    if not (params and is_text) or params.structured_outputs or request.resumable:
        raise Unsupported(
            "cannot check pooling, images, embeddings, grammars or streamed input with no trace"
        )
    return RequestFacts(
        request.request_id,
        request.num_prompt_tokens,
        request.max_tokens,
        priority=request.priority,
        outputs=OUTPUT_KINDS[params.output_kind],
        may_stop=bool(params.stop or params.stop_token_ids) or not params.ignore_eos,
        stops_on_string=bool(params.stop),
        salt=crc32((request.cache_salt or "").encode()),
        adapter=request.lora_request.lora_int_id if request.lora_request else 0,
        skips_cache=bool(params.skip_reading_prefix_cache),
    )
