"""Which kind of cache each of V1's managers is. `conformance.model.caches` has a model of each."""

from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers

from conformance.engines import EngineError, SettingsRefused
from conformance.observation.profile import Checkpoints, Group

# By exact class, since a subclass keeps other blocks: each one's kind, and where its length is.
_LOCAL = {
    managers.SlidingWindowManager: ("sliding window", "sliding_window"),
    managers.ChunkedLocalAttentionManager: ("chunked local", "attention_chunk_size"),
}


def group_of(manager: Any) -> Group:
    if isinstance(manager, managers.MambaManager):
        return _mamba(manager)
    if isinstance(manager, managers.FullAttentionManager):
        return Group("attention", manager.block_size)
    if type(manager) in _LOCAL:
        kind, length = _LOCAL[type(manager)]
        declared = manager if hasattr(manager, length) else manager.manager_config.params
        return _local(Group(kind, manager.block_size, getattr(declared, length)))
    raise EngineError(
        f"cannot observe a model with a {type(manager).__name__}: only Mamba layers and full, "
        "sliding-window and chunked-local attention are modelled"
    )


def caches_answers(manager: Any) -> bool:
    """A window keeps only what a prompt needs, and so did Mamba before 0.35.0."""
    if isinstance(manager, managers.MambaManager):
        return hasattr(manager, "cache_blocks_on_free")
    return type(manager) is not managers.SlidingWindowManager


def _local(group: Group) -> Group:
    """vLLM would start, and assert this at the first step. Only a preset has so small a chunk."""
    if group.kind == "chunked local" and group.details % group.block_size:
        reason = "the model's attention chunk is no multiple of block_size"
        raise SettingsRefused(f"{reason}: they are {group.details} and {group.block_size}", reason)
    return group


def _mamba(manager: Any) -> Group:
    if hasattr(manager, "mamba_cache_mode"):
        moves, declared = manager.mamba_cache_mode != "none", manager.kv_cache_spec
    else:
        moves, declared = manager.prefix_caching, manager
    checkpoints = None
    if hasattr(declared, "prefill_checkpoint_alignment") and manager.has_prefill_checkpoint_blocks:
        checkpoints = Checkpoints(
            manager.cache_hit_alignment_tokens,
            manager.block_pool.hash_block_size,
            declared.prefill_checkpoint_alignment,
            vars(manager).get("drop_eagle_checkpoint_block", False),
            hasattr(manager, "take_pending_prefill_checkpoints"),
        )
    return Group("moving state" if moves else "fixed state", manager.block_size, checkpoints)
