"""Turn what V1's scheduler does, and each decision that it sends, into events."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from vllm.v1.request import RequestStatus

from conformance.observation.events import (
    Admitted,
    Checkpoint,
    Cleared,
    Clearing,
    Deciding,
    Ended,
    Event,
    Executed,
    FreeCalled,
    Loading,
    Preempted,
    Sampled,
    Work,
)
from conformance.probes.hooks import caller, watch
from conformance.probes.names import has
from conformance.probes.v1.read_interval import Pace

# With no more live requests than this, each one's status is read every time.
_FEW_REQUESTS = 32
_FINISHED = frozenset(filter(RequestStatus.is_finished, RequestStatus))
_DECIDING = Deciding()


class SchedulerProbe:
    def __init__(
        self, scheduler: Any, emit: Callable[[Event], None], holds_blocks: Callable[[str], bool]
    ) -> None:
        self._scheduler, self._emit, self._holds_blocks = scheduler, emit, holds_blocks
        self._live: dict[str, list[Any]] = {}  # where names are used again, several may be
        self._may_have_ended: dict[str, object] = {}
        self._was_asked_to_finish = False
        self._pace = Pace(_FEW_REQUESTS, items_per_turn=8)
        self._pending: frozenset[str] = frozenset()
        self.tells_samples = True
        cache = scheduler.kv_cache_manager
        watch(scheduler, "add_request", before=self._adding)
        watch(scheduler, "schedule", before=self._deciding)
        watch(scheduler, "_preempt_request", after=self._preempted)
        watch(scheduler, "update_from_output", before=self._told)
        watch(scheduler, "finish_requests", before=self._finishing)
        watch(cache, "free", before=self._freeing)
        watch(cache, "pop_blocks_for_free", before=self._freeing)
        watch(scheduler, "reset_prefix_cache", before=self._resetting, after=self._was_reset)
        if scheduler.connector:
            watch(cache, "allocate_slots", after=self._allocated)

    def pending(self) -> tuple[frozenset[str], tuple[str, ...]]:
        """The finished IDs, and those of a forced reset, that no decision has yet taken."""
        if (finished := self._scheduler.finished_req_ids) != self._pending:
            self._pending = frozenset(finished)
        return self._pending, tuple(self._scheduler.reset_preempted_req_ids)

    def note_endings(self) -> None:
        """Read from each request's status, which owes nothing to the finished IDs."""
        live = self._live
        if self._pace.is_due(len(live)):
            requests = [request for uses in live.values() for request in uses]
        else:
            names = self._may_have_ended | dict.fromkeys(sorted(self.pending()[0] & live.keys()))
            requests = [request for name in names for request in live.get(name, ())]
        self._may_have_ended, self._was_asked_to_finish = {}, False
        for request in requests:
            if request.status in _FINISHED:
                self._emit(Ended(name := request.request_id, str(request.get_finished_reason())))
                live[name] = [other for other in live[name] if other is not request]
                if not live[name]:
                    del live[name]

    def _adding(self, request: Any) -> None:
        name = request.request_id
        if (session := self._scheduler.requests.get(name)) and session.resumable:
            self._may_have_ended[name] = None
        else:
            self._live.setdefault(name, []).append(request)
            images = tuple([each.identifier for each in request.mm_features])
            self._emit(Admitted(name, images, request.arrival_time))

    def _deciding(self) -> None:
        if self._may_have_ended or self._was_asked_to_finish:
            self.note_endings()
        self._emit(_DECIDING)

    def _finishing(self, request_ids: object) -> None:
        if request_ids != []:
            self._pace.hasten()
            self._was_asked_to_finish = True

    def _preempted(self, _: object, request: Any) -> None:
        self._emit(Preempted(request.request_id))

    def _resetting(self) -> None:
        self._emit(Clearing())

    def _was_reset(self, has_succeeded: bool) -> None:
        self._emit(Cleared(bool(has_succeeded)))

    def _allocated(self, blocks: object, request: Any, *, delay_cache_blocks: bool) -> None:
        if blocks is not None and delay_cache_blocks:
            self._emit(Loading(request.request_id))

    def _told(self, decision: Any, output: Any) -> None:
        if not self.tells_samples:
            return
        self._may_have_ended.update(decision.num_scheduled_tokens)
        tokens = map(tuple, output.sampled_token_ids)
        self._emit(Sampled(dict(zip(output.req_ids, tokens, strict=False))))

    def _freeing(self, request: Any) -> None:
        if request.status in _FINISHED:
            name = request.request_id
            self._may_have_ended[name] = None
            by = caller(("_free_request_blocks",))
            self._emit(FreeCalled(name, 0, self._holds_blocks(name), by))


def _admissions(decision: Any) -> list[Work]:
    lengths, drafts = decision.num_scheduled_tokens, decision.scheduled_spec_decode_tokens
    return [
        Work(
            new.req_id,
            new.num_computed_tokens,
            lengths.get(new.req_id, 0),
            tuple(map(tuple, new.block_ids or ())),
            # Only the V2 model runner is sent them.
            tuple(new.prefill_token_ids or ()),
            len(drafts.get(new.req_id, ())),
        )
        for new in decision.scheduled_new_reqs
    ]


def outline_of_execution(decision: Any) -> Executed:
    """Who has ended and who is admitted. Of those that go on, one stands for all."""
    lengths, cached = decision.num_scheduled_tokens, decision.scheduled_cached_reqs
    going_on = zip(cached.req_ids, cached.num_computed_tokens, strict=True)
    work = [Work(name, start, lengths.get(name, 0)) for name, start in islice(going_on, 1)]
    return Executed(tuple(sorted(decision.finished_req_ids)), (*_admissions(decision), *work))


def execution(decision: Any) -> Executed:
    lengths, drafts = decision.num_scheduled_tokens, decision.scheduled_spec_decode_tokens
    cached, copies = decision.scheduled_cached_reqs, decision.kv_cache_block_copies
    encoded, work = decision.scheduled_encoder_inputs, _admissions(decision)
    going_on = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
    for name, start, blocks in going_on:
        added = tuple(map(tuple, blocks)) if blocks else ()
        work.append(Work(name, start, lengths.get(name, 0), added, None, len(drafts.get(name, ()))))
    return Executed(
        tuple(sorted(decision.finished_req_ids)),
        tuple(work),
        tuple(decision.new_block_ids_to_zero or ()),
        tuple([(copy.src_block_id, copy.dst_block_id) for copy in copies]) if copies else (),
        (),
        tuple(decision.free_encoder_mm_hashes),
        tuple([(name, i) for name, some in encoded.items() for i in some]) if encoded else (),
        _checkpoints(decision),
        has("SchedulerOutput.skip_drafts") and decision.skip_drafts,
    )


def _checkpoints(decision: Any) -> tuple[Checkpoint, ...]:
    """Before 0.36.0 the worker was not told, and went by a rule."""
    if not has("SchedulerOutput.mamba_prefill_checkpoints"):
        return ()
    by_group = decision.mamba_prefill_checkpoints or {}
    orders = ((group, *each) for group in by_group for each in by_group[group].items())
    return tuple(Checkpoint(name, group, *place) for group, name, place in orders)
