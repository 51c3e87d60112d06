"""What a V0 engine resolved its settings to."""

from typing import Any

from vllm import SamplingParams

from conformance.drive import settings
from conformance.observation.profile import Feature, Group, Profile
from conformance.probes.precision import is_steady, tolerance_for
from conformance.trace.model import Settings

PENDING_TABLE = "_finished_requests_ids"


def profile_of(
    engine: Any, slots: int, blocks: int, requested: Settings, available: frozenset[str]
) -> Profile:
    limits, cache, model = engine.scheduler_config, engine.cache_config, engine.model_config
    resolved = {"enable_chunked_prefill": limits.chunked_prefill_enabled}
    steps = limits.num_scheduler_steps if "num_scheduler_steps" in available else 1
    features = {Feature.LOGPROBS, Feature.SAMPLING, Feature.TRUE_STATE}
    if is_steady(model):
        features.add(Feature.STEADY_LOGPROBS)
    # Multi-step scheduling takes no logits processor, and samples ahead of min_tokens.
    if steps == 1 and _takes_logits_processors(engine):
        features.add(Feature.LATE_STOP)
    if "scheduling_policy" in available:
        resolved["scheduling_policy"] = limits.policy
        if limits.policy == "priority":
            features.add(Feature.PRIORITY)
    if "disable_async_output_proc" in available:
        resolved["disable_async_output_proc"] = not model.use_async_output_proc
    return Profile(
        block_size=cache.block_size,
        max_model_len=model.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        token_budget=limits.max_num_batched_tokens,
        chunk=limits.max_num_batched_tokens,
        blocks=blocks,
        slots=slots,
        groups=(Group("attention", cache.block_size),) if blocks else (),
        features=frozenset(features),
        pending_table=PENDING_TABLE,
        lookahead=steps,
        chunks_prompts=limits.chunked_prefill_enabled,
        steps_per_decision=steps,
        reserves_prompt=True,
        tolerance=tolerance_for(model.dtype),
        altered=settings.altered(requested, available, (limits, cache, model), resolved),
    )


def _takes_logits_processors(engine: Any) -> bool:
    """The last releases with V0 refuse them. This leaves a request for the next reset to clear."""
    params = SamplingParams(detokenize=False, logits_processors=[lambda _, logits: logits])
    try:
        engine.add_request("trial", {"prompt_token_ids": [8]}, params)
    except ValueError:
        return False
    return True
