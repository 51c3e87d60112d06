"""Which of the operator's limits a decision has gone past."""

from collections.abc import Iterator
from typing import NamedTuple

from conformance.check.caches import caches_of
from conformance.check.caches.attention import Attention
from conformance.check.requests import Request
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
    for request, work in batch if limits.keeps_images_whole else ():
        end, most = work.start + work.length, min(limits.chunk or limits.tokens, limits.tokens)
        # One that fits no chunk can only be split, or never run.
        if any(i.at < end < i.end and i.tokens <= most for i in request.call.facts.images):
            yield Excess("disable_chunked_mm_input", "ended a chunk inside an image", request)
    for request, work in batch if limits.chunk and len(batch) > 1 else ():
        if work.length > limits.chunk:
            what = f"gave one of several requests {work.length} tokens, where it may {limits.chunk}"
            yield Excess("long_prefill_token_threshold", what, request)


def of_admissions(
    profile: Profile, batch: list[tuple[Request, Work]], free: int
) -> Iterator[Excess]:
    """For a decision that left at most so many blocks. Any of its admissions may be the last."""
    limits = profile.limits
    lacking = {r: _blocks_to_come(profile, work) for r, work in batch if work.tokens is not None}
    request = min(lacking, key=lacking.__getitem__)
    if len(batch) > 1 and free < limits.watermark:
        what = f"admitted a request and left {free} blocks free, of {limits.watermark} to be kept"
        yield Excess("watermark", what, request)
    elif limits.admits_whole_prompts and not profile.lookahead and free < lacking[request]:
        what = f"admitted a prompt that lacks {lacking[request]} blocks, with {free} free"
        yield Excess("scheduler_reserve_full_isl", what, request)


def _blocks_to_come(profile: Profile, admission: Work) -> int:
    """At least: those of full attention, for the rest of its prompt."""
    return sum(
        -(-len(admission.tokens or ()) // cache.block_size) - len(table)
        for cache, table in zip(caches_of(profile), admission.blocks, strict=False)
        if cache.kind == Attention.kind
    )


def of_queue(profile: Profile, request: Request, live: int) -> Iterator[Excess]:
    if live > profile.limits.queued:
        what = f"has {live} requests to choose from, where {profile.limits.queued} may be let in"
        yield Excess("max_num_queued_reqs", what, request)


def of_load(profile: Profile, request: Request, begun: int, under_way: int) -> Iterator[Excess]:
    limits = profile.limits
    if begun > limits.loads_in_a_step > 0:
        what = f"began {begun} loads, where it may begin {limits.loads_in_a_step}"
        yield Excess("max_async_kv_loads_per_step", what, request)
    if under_way > limits.loads_in_flight > 0:
        what = f"left {under_way} loads under way, where {limits.loads_in_flight} may be"
        yield Excess("max_num_inflight_kv_loads", what, request)
