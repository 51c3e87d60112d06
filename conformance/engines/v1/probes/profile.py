"""What a V1 engine resolved its settings to."""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from conformance.engines import EngineError, settings
from conformance.engines.precision import is_steady, tolerance_for
from conformance.observation.profile import Checkpoints, Feature, Group, Profile, Setup


def profile_of(
    core: Any, setup: Setup, available: frozenset[str], computes: bool, takes_logit_bias: bool
) -> Profile:
    config, scheduler = core.vllm_config, core.scheduler
    cache, limits = scheduler.kv_cache_manager, config.scheduler_config
    managers = cache.coordinator.single_type_managers
    groups = tuple(map(_group, managers))
    features = set(Feature)
    if setup.front != "async":
        features.remove(Feature.STREAMS)
    if not computes:
        features.remove(Feature.LOGPROBS)
    if not is_steady(config.model_config):
        features.remove(Feature.STEADY_LOGPROBS)
    if not takes_logit_bias:
        features.remove(Feature.LATE_STOP)
    # A draft model has caches of its own, and changes which tokens a block's hash covers.
    if config.speculative_config and not config.speculative_config.method.startswith("ngram"):
        features.remove(Feature.PROVENANCE)
    budget = limits.max_num_batched_tokens
    return Profile(
        block_size=min(group.block_size for group in groups),
        max_model_len=config.model_config.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        token_budget=budget,
        chunk=min(limits.long_prefill_token_threshold or budget, budget),
        blocks=cache.block_pool.num_gpu_blocks,
        slots=limits.max_num_seqs,
        groups=groups,
        features=frozenset(features),
        pending_table="finished_req_ids",
        lookahead=max(scheduler.num_lookahead_tokens, config.num_speculative_tokens),
        chunks_prompts=limits.enable_chunked_prefill,
        in_flight=core.batch_queue_size,
        matches_inside_blocks=cache.block_pool.hash_block_size < groups[0].block_size
        and config.cache_config.enable_prefix_caching,
        stream_interval=limits.stream_interval,
        tolerance=tolerance_for(config.model_config.dtype),
        altered=settings.altered(
            setup.settings,
            available,
            (limits, config.cache_config, config.model_config),
            {"scheduling_policy": limits.policy},
        ),
        offloads=scheduler.connector is not None,
        makes_up_tokens=not computes,
    )


def _group(manager: Any) -> Group:
    if isinstance(manager, MambaManager):
        if hasattr(manager, "mamba_cache_mode"):
            moves = manager.mamba_cache_mode != "none"
            declared = manager.kv_cache_spec
        else:
            moves, declared = manager.prefix_caching, manager
        checkpoints = None
        if (
            hasattr(declared, "prefill_checkpoint_alignment")
            and manager.has_prefill_checkpoint_blocks
        ):
            checkpoints = Checkpoints(
                manager.cache_hit_alignment_tokens,
                manager.block_pool.hash_block_size,
                declared.prefill_checkpoint_alignment,
            )
        return Group("moving state" if moves else "fixed state", manager.block_size, checkpoints)
    if isinstance(manager, FullAttentionManager):
        return Group("attention", manager.block_size)
    raise EngineError(
        f"cannot observe a model with a {type(manager).__name__}: "
        "only full attention and Mamba layers are modelled"
    )
