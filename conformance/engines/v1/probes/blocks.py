"""Read V1's pools as they stand."""

from typing import Any

from conformance.engines.v1.probes.offloading import ChunkProbe
from conformance.engines.v1.probes.scheduler import BLOCKS, block_ids
from conformance.observation.snapshot import Pool, Snapshot, Units


def snapshot(scheduler: Any, on_workers: tuple[Pool, ...], chunks: ChunkProbe | None) -> Snapshot:
    return Snapshot(
        (*on_workers, _blocks(scheduler), *([chunks.pool()] if chunks else ())),
        tuple(sorted(scheduler.finished_req_ids)),
        tuple(scheduler.reset_preempted_req_ids),
        bool(chunks and chunks.is_transferring),
    )


def _blocks(scheduler: Any) -> Pool:
    cache = scheduler.kv_cache_manager
    pool, groups = cache.block_pool, cache.coordinator.single_type_managers
    deferred = [block for _, blocks in scheduler.deferred_frees for block in blocks]
    deferred += [block for group in groups for pair in group._pending_cow_copies for block in pair]
    return Pool(
        BLOCKS,
        "req_to_blocks",
        pool.num_gpu_blocks,
        _free_list(pool),
        tuple(
            [
                {name: block_ids(blocks) for name, blocks in group.req_to_blocks.items() if blocks}
                for group in groups
            ]
        ),
        shared=pool.enable_caching,
        reserved=(pool.null_block.block_id,),
        deferred=block_ids(deferred),
        free_count=pool.get_num_free_blocks(),
        ref_counts={b.block_id: b.ref_cnt for b in pool.blocks if b.ref_cnt and not b.is_null},
    )


def _free_list(pool: Any) -> Units:
    queue = pool.free_block_queue
    block, end = queue.fake_free_list_head.next_free_block, queue.fake_free_list_tail
    free = []
    # Bounded, since a block that was freed twice can close the list into a ring.
    for _ in range(pool.num_gpu_blocks + 1):
        if block is end or block is None:
            break
        free.append(block.block_id)
        block = block.next_free_block
    return tuple(free)
