"""Which kind of cache each of V1's managers is. `conformance.check.caches` has a model of each.

A subclass keeps other blocks than its parent, so it is never taken for that.
"""

from typing import Any

from conformance.errors import EngineError, SettingsRefused
from conformance.observation.profile import Checkpoints, Group
from conformance.probes.names import has, is_exactly, is_released_cache_class
from conformance.probes.renames import as_we_know
from conformance.probes.v1.blocks import managers_of

_MODELLED = (
    "MambaManager",
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "CrossAttentionManager",
)
_OF_HISPARSE = "HiSparse moves blocks between a host pool and the device, by a device's kernels"
# The other classes of the releases that we know. A manager says all that we model of its specs.
_LEFT_OUT = {
    "CircularBufferManager": "the ring of recent keys of compressed attention is not modelled",
    "DFlashSlidingWindowManager": "it serves a DFlash drafter, and those are not modelled",
    "RSWAManager": "it frees the blocks between a prompt and its window, which is not modelled",
    "SinkFullAttentionManager": "its sinks lie in blocks that no request holds",
    "HiddenStateCacheSpec": "it serves the extraction of hidden states, which is not driven",
    "NVFP4AttentionSpec": "a quantized cache needs a device's kernels",
    **dict.fromkeys(
        ("SelfAddressedMLASpec", "SdsaCoreSpec", "SdsaIndexerSpec"),
        "it is checked as plain attention if a model has it, and no preset does",
    ),
}


def why_left_out(name: str) -> str | None:
    if "HiSparse" in name:
        return _OF_HISPARSE
    is_modelled = name in _MODELLED or name.endswith(("Spec", "SingleTypeKVCacheManager"))
    return _LEFT_OUT.get(name, None if is_modelled else "its blocks are not modelled")


def groups_of(scheduler: Any) -> tuple[Group, ...]:
    is_by_layer = has("KVCacheGroup.kv_cache_specs")
    for group in scheduler.kv_cache_config.kv_cache_groups:
        for spec in group.kv_cache_specs.values() if is_by_layer else (group.kv_cache_spec,):
            # Of a spec that a release has, the manager says all that we model.
            kind = type(spec)
            is_vllms = kind.__module__.startswith("vllm.")
            if not (is_vllms and is_released_cache_class(as_we_know(kind.__name__))):
                raise _unmodelled(spec, "its base release has no such spec")
    return tuple(_group_of(manager, scheduler) for manager in managers_of(scheduler))


def _group_of(manager: Any, scheduler: Any) -> Group:
    if is_exactly(manager, "MambaManager"):
        return _mamba(manager)
    if is_exactly(manager, "FullAttentionManager"):
        return Group("attention", manager.block_size)
    if is_exactly(manager, "SlidingWindowManager"):
        is_own = has("SlidingWindowManager.sliding_window")
        declared = manager if is_own else manager.manager_config.params
        return Group("sliding window", manager.block_size, declared.sliding_window)
    if is_exactly(manager, "ChunkedLocalAttentionManager"):
        return _chunked(Group("chunked local", manager.block_size, manager.attention_chunk_size))
    if is_exactly(manager, "CrossAttentionManager"):
        model = scheduler.vllm_config.model_config
        if length := getattr(model.hf_text_config, "max_source_positions", 0):
            return Group("cross-attention", manager.block_size, length)
        raise _unmodelled(manager, "its encoder's output has no fixed length, as Whisper's has")
    raise _unmodelled(manager, why_left_out(type(manager).__name__) or "it is not vLLM's own")


def _unmodelled(thing: object, why: str) -> EngineError:
    kind = type(thing)
    parent = f"It derives from {kind.__mro__[1].__name__}, but may keep other blocks"
    return EngineError(f"cannot observe a model with a {kind.__name__}: {why}. {parent}")


def caches_answers(manager: Any) -> bool:
    """A window keeps only what a prompt needs, and so did Mamba before 0.35.0."""
    if is_exactly(manager, "MambaManager"):
        return has("MambaManager.cache_blocks_on_free")
    return not is_exactly(manager, "SlidingWindowManager")


def _chunked(group: Group) -> Group:
    """vLLM would start, and assert this at the first step. Only a preset has so small a chunk."""
    if group.details % group.block_size:
        reason = "the model's attention chunk is no multiple of block_size"
        raise SettingsRefused(f"{reason}: they are {group.details} and {group.block_size}", reason)
    return group


def _mamba(manager: Any) -> Group:
    if has("MambaManager.prefix_caching"):
        moves = manager.prefix_caching
    else:
        moves = manager.mamba_cache_mode != "none"
    checkpoints = None
    if has("MambaManager.has_prefill_checkpoint_blocks") and manager.has_prefill_checkpoint_blocks:
        is_own = has("MambaManager.prefill_checkpoint_alignment")
        checkpoints = Checkpoints(
            manager.cache_hit_alignment_tokens,
            manager.block_pool.hash_block_size,
            (manager if is_own else manager.kv_cache_spec).prefill_checkpoint_alignment,
            has("MambaManager.drop_eagle_checkpoint_block") and manager.drop_eagle_checkpoint_block,
            has("MambaManager.take_pending_prefill_checkpoints"),
        )
    return Group("moving state" if moves else "fixed state", manager.block_size, checkpoints)
