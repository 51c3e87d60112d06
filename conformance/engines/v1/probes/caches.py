"""Which kind of cache each of V1's managers is. `conformance.model.caches` has a model of each."""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from conformance.engines import EngineError
from conformance.observation.profile import Checkpoints, Group


def group_of(manager: Any) -> Group:
    if isinstance(manager, MambaManager):
        return _mamba(manager)
    if isinstance(manager, FullAttentionManager):
        return Group("attention", manager.block_size)
    raise EngineError(
        f"cannot observe a model with a {type(manager).__name__}: "
        "only full attention and Mamba layers are modelled"
    )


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
        )
    return Group("moving state" if moves else "fixed state", manager.block_size, checkpoints)
