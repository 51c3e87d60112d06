from typing import Any

from conformance.export.parts.given import AHEAD, FOR_SESSIONS, STATE_BLOCKS, V0
from conformance.export.parts.watching import Bug


def after_change(run: Any) -> None:
    """A running request holds no more blocks than it needs."""
    for request in run.scheduler.running:
        name = request.request_id
        if V0:
            manager = run.scheduler.block_manager
            for sequence in request.get_seqs():
                if sequence.seq_id in manager.block_tables:
                    held = len(manager.get_block_table(sequence))
                    needed = -(-(sequence.get_len() + AHEAD) // manager.block_size)
                    if held > needed:
                        raise Bug(f"{name!r} holds {held} blocks, and needs {needed}")
        else:
            length = max(request.num_tokens, request.num_computed_tokens) + AHEAD
            for group in run.scheduler.kv_cache_manager.coordinator.single_type_managers:
                held = sum(not block.is_null for block in group.req_to_blocks[name])
                needed = -(-length // group.block_size)
                if type(group).__name__ == "MambaManager":
                    needed = STATE_BLOCKS
                    if FOR_SESSIONS:
                        needed += FOR_SESSIONS * request.resumable  # its last drafts' blocks
                if held > needed:
                    raise Bug(f"{name!r} holds {held} blocks in a group, and needs {needed}")
