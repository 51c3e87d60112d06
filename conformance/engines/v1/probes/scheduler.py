"""Turn what V1's scheduler, block pool and model runner do into events."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.request import RequestStatus

from conformance.engines.probing import caller, watch
from conformance.observation.events import (
    Acquired,
    Admitted,
    Deciding,
    Ended,
    Event,
    Executed,
    FreeCalled,
    Preempted,
    Published,
    Released,
    Sampled,
    Work,
)
from conformance.observation.snapshot import Units

BLOCKS = "cache blocks"
_CACHING = ("cache_", "_cache_")


def block_ids(blocks: Iterable[Any]) -> Units:
    return tuple([block.block_id for block in blocks if not block.is_null])


class SchedulerProbe:
    def __init__(self, scheduler: Any, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._live: dict[int, Any] = {}
        self._known = scheduler.requests
        cache = scheduler.kv_cache_manager
        self._groups = cache.coordinator.single_type_managers
        watch(scheduler, "add_request", before=self._adding)
        watch(scheduler, "schedule", before=self._deciding)
        watch(scheduler, "_preempt_request", after=self._preempted)
        watch(scheduler, "update_from_output", before=self._sampled)
        watch(cache, "free", before=self._freeing)
        watch(cache, "pop_blocks_for_free", before=self._freeing)
        self._watch_pool(cache.block_pool)

    def note_endings(self) -> None:
        """Read from each request's status, which owes nothing to the finished IDs."""
        for key, request in list(self._live.items()):
            if RequestStatus.is_finished(request.status):
                del self._live[key]
                self._emit(Ended(request.request_id, str(request.get_finished_reason())))

    def _adding(self, request: Any) -> None:
        if not (request.resumable and request.request_id in self._known):
            self._live[id(request)] = request
            self._emit(Admitted(request.request_id))

    def _deciding(self, *_: object, **__: object) -> None:
        self.note_endings()
        self._emit(Deciding())

    def _preempted(self, _: object, request: Any, *__: object, **___: object) -> None:
        self._emit(Preempted(request.request_id))

    def _sampled(self, _: object, output: Any) -> None:
        tokens = map(tuple, output.sampled_token_ids)
        self._emit(Sampled(dict(zip(output.req_ids, tokens, strict=False))))

    def _freeing(self, request: Any, *_: object, **__: object) -> None:
        if request.is_finished():
            name = request.request_id
            held = any(group.req_to_blocks.get(name) for group in self._groups)
            self._emit(FreeCalled(name, 0, held, caller(("_free_request_blocks",))))

    def _watch_pool(self, pool: Any) -> None:
        def acquired(blocks: Iterable[Any]) -> None:
            if units := block_ids(blocks):
                self._emit(Acquired(BLOCKS, units))

        def cached_full(
            _: object,
            request: Any,
            blocks: Any,
            num_cached_blocks: int,
            num_full_blocks: int,
            **__: Any,
        ) -> None:
            cached_partial(None, request, *blocks[num_cached_blocks:num_full_blocks])

        def cached_partial(
            _: object, request: Any, *blocks: Any, block: Any = None, **__: Any
        ) -> None:
            if units := block_ids([block] if block else blocks):
                self._emit(Published(request.request_id, units, caller(_CACHING)))

        free_blocks = pool.free_blocks

        def freeing(ordered_blocks: Iterable[Any], *args: object, **kwargs: object) -> object:
            # Callers pass iterators, which can be read only once.
            blocks = list(ordered_blocks)
            if units := block_ids(blocks):
                self._emit(Released(BLOCKS, units, caller(("free",))))
            return free_blocks(blocks, *args, **kwargs)

        pool.free_blocks = freeing
        watch(pool, "get_new_blocks", after=lambda blocks, *_, **__: acquired(blocks))
        watch(pool, "touch", before=acquired)
        watch(pool, "cache_full_blocks", after=cached_full)
        watch(pool, "cache_partial_block", after=cached_partial)
        # A pending copy takes one more reference to the block that its request goes on using.
        watch(pool, "move_block_hashes", before=lambda source, _: acquired([source]))
        for group in self._groups:
            watch(group, "_apply_cow", before=lambda _, __, ___, copy: acquired([copy]))


def execution(decision: Any) -> Executed:
    copies = decision.kv_cache_block_copies or ()
    return Executed(
        tuple(sorted(decision.finished_req_ids)),
        _work(decision),
        tuple(decision.new_block_ids_to_zero or ()),
        tuple([(copy.src_block_id, copy.dst_block_id) for copy in copies]),
    )


def _work(decision: Any) -> tuple[Work, ...]:
    cached = decision.scheduled_cached_reqs
    sent = [
        (new.req_id, new.num_computed_tokens, new.block_ids, tuple(new.prefill_token_ids))
        for new in decision.scheduled_new_reqs
    ]
    continuing = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
    lengths, drafts = decision.num_scheduled_tokens, decision.scheduled_spec_decode_tokens
    return tuple(
        [
            Work(
                name,
                start,
                lengths.get(name, 0),
                tuple(map(tuple, blocks)) if blocks else (),
                tokens,
                len(drafts.get(name, ())),
            )
            for name, start, blocks, tokens in [*sent, *[(*old, None) for old in continuing]]
        ]
    )
