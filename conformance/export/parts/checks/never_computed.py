from typing import Any

from conformance.export.parts.watching import Bug

computed: list[tuple[Any, int]] = []  # the request and the end of each chunk that ran


def on_batch(run: Any, batch: Any) -> None:
    """A request may skip only tokens that an earlier batch really computed."""
    for new in batch.scheduled_new_reqs:
        skips = new.num_computed_tokens
        prefix = list(run.scheduler.requests[new.req_id].all_token_ids[:skips])
        ends = [end for r, end in computed if list(r.all_token_ids[:skips]) == prefix]
        if skips > (ran := max(ends, default=0)):
            raise Bug(f"{new.req_id!r} skips its first {skips} tokens, and {ran} ran")
    for request in map(run.scheduler.requests.get, batch.num_scheduled_tokens):
        computed.append((request, request.num_computed_tokens))
