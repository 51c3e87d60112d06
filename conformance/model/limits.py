"""Which of the operator's limits a decision has gone past."""

from collections.abc import Iterator
from typing import NamedTuple

from conformance.model.caches import caches_of
from conformance.model.caches.attention import Attention
from conformance.model.requests import Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile


class Excess(NamedTuple):
    setting: str
    what: str  # the decision did
    request: Request


def of_batch(profile: Profile, batch: list[tuple[Request, Work]]) -> Iterator[Excess]:
    limits = profile.limits
    if (tokens := sum(work.length for _, work in batch)) > limits.tokens > 0:
        what = f"ran {tokens} tokens, where {limits.tokens} may run"
        yield Excess("the token budget", what, batch[-1][0])
    if len(batch) > limits.running > 0:
        what = f"ran {len(batch)} requests, where {limits.running} may run"
        yield Excess("max_num_active_seqs", what, batch[-1][0])
    for request, work in batch if limits.chunk and len(batch) > 1 else ():
        if work.length > limits.chunk:
            what = f"gave one of several requests {work.length} tokens, where it may {limits.chunk}"
            yield Excess("long_prefill_token_threshold", what, request)


def of_admission(
    profile: Profile, request: Request, work: Work, free: int, is_alone: bool
) -> Iterator[Excess]:
    """For a decision's only admission, which left at most so many blocks free."""
    limits = profile.limits
    if not is_alone and free < limits.watermark:
        what = f"admitted a request and left {free} blocks free, of {limits.watermark} to be kept"
        yield Excess("watermark", what, request)
    elif limits.admits_whole_prompts and not profile.lookahead:
        lacking = sum(
            -(-len(work.tokens or ()) // cache.block_size) - len(table)
            for cache, table in zip(caches_of(profile), work.blocks, strict=False)
            if cache.kind == Attention.kind
        )
        if free < lacking:
            what = f"admitted a prompt that lacks {lacking} blocks, with {free} free"
            yield Excess("scheduler_reserve_full_isl", what, request)


def of_load(profile: Profile, request: Request, begun: int, under_way: int) -> Iterator[Excess]:
    limits = profile.limits
    if begun > limits.loads_in_a_step > 0:
        what = f"began {begun} loads, where it may begin {limits.loads_in_a_step}"
        yield Excess("max_async_kv_loads_per_step", what, request)
    if under_way > limits.loads_in_flight > 0:
        what = f"left {under_way} loads under way, where {limits.loads_in_flight} may be"
        yield Excess("max_num_inflight_kv_loads", what, request)
