from typing import Any

from conformance.export.parts.watching import Bug

in_use: set[int] = set()


def on_batch(run: Any, batch: Any) -> None:
    """Copies come first in a step, so none may read a block that is new in it."""
    copies = [tuple(pair) for pair in batch.kv_cache_block_copies or ()]
    if early := [pair for pair in copies if pair[0] not in in_use]:
        raise Bug(f"the copies {early} read blocks that are written later in the step")
    blocks = run.scheduler.kv_cache_manager.block_pool.blocks
    in_use.update(block.block_id for block in blocks if block.ref_cnt)
