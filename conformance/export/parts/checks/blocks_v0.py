from typing import Any

from conformance.export.parts.given import CAUSE
from conformance.export.parts.watching import Bug


def at_end(run: Any) -> None:
    """Once every request has ended, every block is free."""
    manager = run.scheduler.block_manager
    if CAUSE.startswith("swap"):
        free, total = manager.get_num_free_cpu_blocks(), manager.num_total_cpu_blocks
    else:
        free, total = manager.get_num_free_gpu_blocks(), manager.num_total_gpu_blocks
    if free != total:
        raise Bug(f"every request has ended, but {free} of {total} blocks are free")
