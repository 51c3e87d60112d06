"""Read a request's facts from the `Request` that the scheduler is given."""

from typing import Any
from zlib import crc32

from vllm.sampling_params import RequestOutputKind

from conformance.observation.facts import (
    CUMULATIVE,
    DELTA,
    FINAL,
    OPAQUE,
    Embeds,
    RequestFacts,
)

OUTPUT_KINDS = {
    RequestOutputKind.CUMULATIVE: CUMULATIVE,
    RequestOutputKind.DELTA: DELTA,
    RequestOutputKind.FINAL_ONLY: FINAL,
}
NO_LIMIT = 1 << 40


def facts_of(request: Any) -> RequestFacts:
    """Under the engine's ID. The outputs of what it describes are read only once it has ended."""
    params = request.sampling_params
    # Only what it holds is followed of an image, which is as for embeddings.
    images = (
        Embeds(crc32(each.identifier.encode()), each.mm_position.offset, each.mm_position.length)
        for each in request.mm_features
    )
    return RequestFacts(
        request.request_id,
        request.num_prompt_tokens,
        NO_LIMIT if request.resumable else request.max_tokens,
        priority=request.priority,
        outputs=FINAL,
        may_stop=True,
        salt=crc32((request.cache_salt or "").encode()),
        adapter=request.lora_request.lora_int_id if request.lora_request else 0,
        embeds=tuple(images),
        skips_cache=bool(params and params.skip_reading_prefix_cache),
        params=OPAQUE if request.resumable or not params else "",
    )
