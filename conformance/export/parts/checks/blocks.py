from collections import Counter
from typing import Any

from conformance.export.parts.watching import Bug


def after_change(run: Any) -> None:
    """A block's reference count is its number of holders. One with none is free."""
    cache = run.scheduler.kv_cache_manager
    held = [blocks for _, blocks in run.scheduler.deferred_frees]
    for group in cache.coordinator.single_type_managers:
        held += [*group.req_to_blocks.values(), *group._pending_cow_copies]
    holders = Counter(block.block_id for blocks in held for block in blocks)
    counts = {b.block_id: b.ref_cnt for b in cache.block_pool.blocks if not b.is_null}
    if wrong := {b: (n, holders[b]) for b, n in counts.items() if n != holders[b]}:
        raise Bug(f"these blocks' ref_cnt and number of holders differ: {wrong}")
    if (free := cache.block_pool.get_num_free_blocks()) != [*counts.values()].count(0):
        raise Bug(f"the pool counts {free} blocks as free, and ref_cnt says {counts}")


def at_end(run: Any) -> None:
    run.step(2)  # for the frees that wait on a batch in flight
    blocks = run.scheduler.kv_cache_manager.block_pool.blocks
    if held := [b.block_id for b in blocks if b.ref_cnt and not b.is_null]:
        raise Bug(f"every request has ended, but blocks {held} are still held")
