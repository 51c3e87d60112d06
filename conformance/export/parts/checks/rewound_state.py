from typing import Any

from conformance.export.parts.watching import Bug

ran_to: dict[str, int] = {}


def on_batch(run: Any, batch: Any) -> None:
    """A Mamba state cannot be wound back, so a session resumes at its end or a block's."""
    for new in batch.scheduled_new_reqs:
        start, end = new.num_computed_tokens, ran_to.get(new.req_id, 0)
        if start < end and start % run.scheduler.block_size:
            raise Bug(f"{new.req_id!r} resumes after token {start}, from the state after {end}")
    for name in batch.num_scheduled_tokens:
        ran_to[name] = run.scheduler.requests[name].num_computed_tokens
