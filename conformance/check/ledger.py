"""What should be true, worked out from events alone: the client's calls, and what the probes saw.

Nothing here is copied from a counter or table that an invariant checks. A transition costs time in
proportion to its events, however many requests there are.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from conformance.check import connector_events, decisions, limits
from conformance.check.caches import caches_of
from conformance.check.caches.local import Local
from conformance.check.encoder import EncoderCache
from conformance.check.prefix_cache.reuse import Reuse, can_follow
from conformance.check.requests import Call, Phase, Request
from conformance.check.scheduling_order import SchedulingOrder
from conformance.check.shadow_memory import Awaiting, Shadow
from conformance.check.transfers import transfers_of
from conformance.check.transition import Answer, Transition
from conformance.observation.events import (
    Acquired,
    Admitted,
    Called,
    Cleared,
    Clearing,
    Deciding,
    EncoderCleared,
    Ended,
    Evicted,
    Executed,
    Failed,
    FreeCalled,
    IdsTaken,
    Loading,
    Observation,
    Output,
    Preempted,
    Published,
    Received,
    Released,
    Sampled,
)
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Pool, Snapshot
from conformance.trace.ops import (
    ABORT_ALL,
    Abort,
    Add,
    Append,
    Compile,
    EndInput,
    Pause,
    Read,
    Resume,
    Step,
    Transfer,
    Wait,
)


class Ledger:
    def __init__(self, profile: Profile, empty: Snapshot, mark: str = "") -> None:
        """`mark` ends each label, to tell one engine's requests from another's."""
        self.profile, self.mark = profile, mark
        self.caches = caches_of(profile)
        self.local_caches = [cache for cache in self.caches if isinstance(cache, Local)]
        self.transfers = transfers_of(profile)
        self.snapshot = empty
        self.last = Transition(Step(), empty)
        self.calls: list[Call] = []
        self.first_call: dict[str, Call] = {}
        self.latest_call: dict[str, Call] = {}
        self.latest_request: dict[str, Request] = {}
        self._latest_on_worker: dict[str, Request] = {}
        # Live requests, and ended ones whose ID is pending, in order of arrival.
        self.unsettled: dict[Request, None] = {}
        self.in_phase: dict[Phase, dict[Request, None]] = {phase: {} for phase in Phase}
        self._unsettled_uses: dict[str, list[Request]] = {}
        self.runnable = 0
        self.paused = False
        self.clearing: Pause | None = None  # a pause whose reset is still to come
        self.holds_outputs = False
        self.decisions = 0
        self.executed_decision = 0
        self.steps_without_work = 0
        self.steps_without_advance = 0
        self.steps_transferring = 0
        self.steps_awaiting_trace = 0
        self.loads_in_vain = 0  # for requests that had one before, since anything last advanced
        is_shadowed = Feature.PROVENANCE in profile.features
        self.shadow = Shadow(profile, self.transfers) if is_shadowed else None
        self.for_shadow: Callable[[Awaiting], None] = (
            self.shadow.note if self.shadow else lambda _: None
        )
        # For each pool and unit, the decisions begun when it was last taken.
        self.acquired_after: dict[tuple[str, int], int] = {}
        self._reuse = Reuse(profile) if can_follow(profile) else None
        self._turns = (
            SchedulingOrder(profile, self.in_phase) if Feature.TURNS in profile.features else None
        )
        self._encoder: EncoderCache | None = None
        self._uses: Counter[str] = Counter()
        self._acquisitions: dict[str, dict[int, int]] = {}
        self._freed: set[tuple[Request | None, int]] = set()
        self._decision_carried: tuple[str, ...] = ()

    def live(self) -> list[Request]:
        return [request for request in self.unsettled if request.phase is not Phase.ENDED]

    def running(self) -> list[Request]:
        return [*self.in_phase[Phase.DECODE], *self.in_phase[Phase.PREFILL]]

    @property
    def is_transferring(self) -> bool:
        return self.snapshot.is_transferring or bool(self.transfers.in_use)

    def label(self, name: str) -> str:
        return self.latest_request[name].label if name in self.latest_request else name

    def holder(self, pool: Pool, name: str) -> Request | None:
        """Where a name is used again, the worker holds for the use that it last saw."""
        on_worker = self._latest_on_worker.get(name) if pool.on_worker else None
        return on_worker or self.latest_request.get(name)

    def record(self, seen: Observation) -> None:
        """Its first event is the client's call."""
        if self.last.in_question:
            self._settle()
        for event in seen.events:
            _HANDLERS[type(event)](self, event)
        last = self.last
        last.is_silent = len(seen.events) <= 2
        if not last.failure:
            self._complete()
        if seen.snapshot:
            self.snapshot = seen.snapshot
        if ended := self.in_phase[Phase.ENDED]:
            was, now = last.before.pending_finished, self.snapshot.pending_finished
            is_calm = not last.executed and frozenset(now).issuperset(was)
            last.in_question = last.ended if is_calm else list(ended)

    def _settle(self) -> None:
        pending = self.snapshot.pending_finished
        for request in self.last.in_question:
            if request.deliveries or request.name not in pending:
                del self.unsettled[request], self.in_phase[Phase.ENDED][request]
                uses = self._unsettled_uses[request.name]
                uses.remove(request)
                if not uses:
                    del self._unsettled_uses[request.name]
            else:
                request.was_pending = True

    def _move(self, request: Request, phase: Phase) -> None:
        if phase is not request.phase:
            del self.in_phase[request.phase][request]
            self.runnable -= request.is_runnable
            request.phase = phase
            self.in_phase[phase][request] = None
            self.runnable += request.is_runnable
            self.last.changed_rights = True

    def _called(self, event: Called) -> None:
        op, tokens = event
        last = self.last = Transition(op, self.snapshot, tokens)
        if self._reuse and type(op) is not Step:
            self._reuse.called(op, not (self.runnable or self.is_transferring or self.clearing))
        if type(op) is Step:
            if self.profile.connector:
                last.was_transferring = self.is_transferring
            self.holds_outputs = op.hold
            for request in self.unsettled if op.hold else ():
                request.call.has_lagged = True
        elif type(op) is Add:
            uses = self._uses[op.id]
            label = f"{op.id}#{uses + 1}" if uses else op.id
            last.call = Call(op, label + self.mark, tokens, len(self.calls))
            last.legal = self.profile.admits(op.prompt)
            if op.images:
                last.legal &= self.profile.admits_images(op.images)
        elif type(op) is Compile:
            self._compiled(self.latest_call[op.id], op.fails)
        elif type(op) is Append:
            last.call = self.latest_call[op.id]
            last.legal = self.profile.admits(op.prompt)
        elif type(op) is EndInput:
            last.call = self.latest_call[op.id]
            last.call.end_input()
        elif type(op) is Read:
            self.latest_call[op.id].reads = True
        elif type(op) is Abort:
            self.holds_outputs &= not op.mid_step
            if call := self.latest_call.get(op.id):
                last.call, call.aborted = call, call.aborted or call.is_open
        elif type(op) is Pause:
            self._pausing(op)
        elif type(op) is Transfer:
            self.transfers.let_end(op)

    def _pausing(self, pause: Pause) -> None:
        self.clearing = pause if pause.clears else None
        if pause.mode == ABORT_ALL:
            self.holds_outputs = False
            self.last.dismissed = self.live()
            for request in self.last.dismissed:
                request.call.is_dismissed = True

    def _compiled(self, call: Call, fails: bool) -> None:
        call.is_compiling, call.grammar_has_failed = False, fails
        for request in call.requests:
            if request.phase is Phase.COMPILING:
                self._move(request, Phase.WAITING)

    def _complete(self) -> None:
        """The part of a call's meaning that holds only once it has returned."""
        op, call = self.last.op, self.last.call
        if self.last.ended or type(op) in (Append, Compile):
            # What was in the way may be gone, or new work may have come.
            self.steps_without_work = self.steps_without_advance = self.steps_transferring = 0
        if type(op) not in (Step, Wait, Transfer) or (type(op) is Transfer and op.fails):
            self.loads_in_vain = 0
        if type(op) is Step:
            self._count_step()
        elif call and type(op) is Add:
            self._uses[op.id] += 1
            self.calls.append(call)
            self.latest_call[op.id] = call
            self.first_call.setdefault(op.id, call)
        elif call and type(op) is Append:
            call.append(op, self.last.tokens)
            for request in call.requests:
                if request.phase is Phase.AWAITING:
                    self._move(request, Phase.WAITING)
        elif isinstance(op, Pause | Resume):
            self.paused = isinstance(op, Pause)

    def _count_step(self) -> None:
        last = self.last
        moved = last.advanced or bool(last.ended)
        is_at_rest = self.paused and not self.clearing
        self.steps_awaiting_trace = 0 if moved else self.steps_awaiting_trace + 1
        if moved or is_at_rest:
            self.steps_transferring = self.loads_in_vain = 0
        elif self.transfers.awaited:
            self.steps_without_work = 0
            return
        elif last.was_transferring or not last.looked_up.isdisjoint(self.transfers.unanswered):
            self.steps_transferring += 1
            self.steps_without_work = 0
            return
        if moved or is_at_rest or not (self.runnable or self.clearing):
            self.steps_without_work = self.steps_without_advance = 0
            return
        if last.ran:
            # Recomputing has its own bound.
            self.steps_without_work = self.loads_in_vain = 0
        else:
            self.steps_without_work += 1
        self.steps_without_advance += 1

    def _admitted(self, event: Admitted) -> None:
        call = self.last.call
        assert call, "vLLM admitted a request outside an add"
        label = f"{call.label}/{len(call.requests)}" if call.add.n > 1 else call.label
        request = self.latest_request[event.name] = Request(event.name, label, call, self.decisions)
        call.requests += (request,)
        if self.shadow and (call.add.cache_key or call.add.insets):
            self.shadow.keys[event.name] = call.add.cache_key, call.add.insets
        if call.add.has_own_cache_rules and self.shadow and self.shadow.residents:
            self.shadow.residents.ignored.add(event.name)
        if call.add.images:
            self._encoder = self._encoder or EncoderCache()
            self._encoder.admit(event.name, event.image_keys, call.add.images)
        self.unsettled[request] = self.in_phase[request.phase][request] = None
        self._unsettled_uses.setdefault(event.name, []).append(request)
        self.runnable += 1
        if call.is_compiling:
            self._move(request, Phase.COMPILING)

    def _ended(self, event: Ended) -> None:
        for request in self._unsettled_uses.get(event.name, ()):
            if request.phase is not Phase.ENDED:
                request.ended_while = request.phase
                if self._reuse:
                    self._reuse.repeats.interrupt(event.name)
                request.ended_by, request.ended_after = event.reason, self.decisions
                self._move(request, Phase.ENDED)
                self.last.ended.append(request)
                return

    def _preempted(self, event: Preempted) -> None:
        request = self.latest_request[event.name]
        reached, request.reached, request.loaded = request.reached, 0, 0
        request.preemptions += 1
        if self._reuse:
            self._reuse.repeats.interrupt(event.name)
        # A reset or a failed load names its own victims.
        is_chosen = self.last.decided and not (self.last.is_resetting or self.last.is_answered)
        if self._turns and is_chosen:
            self.last.out_of_turn += tuple(self._turns.of_preemption(request, reached))
        request.preempted_in = self.decisions
        if request.phase is not Phase.ENDED:
            self._move(request, Phase.PREEMPTED)
        self.last.preempted += (request,)
        self.for_shadow(event)

    def _deciding(self, event: Deciding) -> None:
        self.decisions += 1
        self.last.decided, self.last.is_answered, self.last.loads_begun = True, False, 0
        self.for_shadow(event)

    def _evicted(self, event: Evicted) -> None:
        if self._reuse:
            self._reuse.evicted(event)
        self.for_shadow(event)

    def _published(self, event: Published) -> None:
        if self._reuse:
            self._reuse.published(event)
        self.for_shadow(event)

    def _clearing(self, event: Clearing) -> None:
        self.last.is_resetting = True

    def _cleared(self, event: Cleared) -> None:
        self.last.is_resetting = False
        if event.has_succeeded:
            if self._reuse:
                self._reuse.cleared(self.last.op, not self.runnable)
            self.for_shadow(event)

    def _encoder_cleared(self, event: EncoderCleared) -> None:
        self.clearing = None
        if self._encoder:
            self._encoder.clear()

    def _ids_taken(self, event: IdsTaken) -> None:
        self.last.ids_taken_by = event.by

    def _executed(self, event: Executed) -> None:
        last = self.last
        # One decision is one delivery, however many executions it feeds.
        carried = self._decision_carried if self.executed_decision == self.decisions else ()
        self.executed_decision, self._decision_carried = self.decisions, event.finished
        for name in event.finished:
            if name not in carried:
                self._deliver(name)
        for rank, told in enumerate(event.told_to_ranks) if event.finished else ():
            last.untold_ranks += tuple((name, rank) for name in event.finished if name not in told)
        last.executed = True
        last.ran |= bool(event.work)
        if self._encoder:
            last.encoding = self._encoder.play(event)
        if self._reuse and event.copies:
            self._reuse.repeats.copy(event.copies)
        if self._turns:
            decisions.review(self, self._turns, event)
        for work in event.work:
            request = self.latest_request[work.name]
            # Otherwise a decision that lasts several steps still runs an earlier use of the name.
            if request.admitted_after != self.decisions:
                last.work.append(work)
                request.computed += work.length
                if work.tokens is not None and not request.on_worker:
                    request.first_hit = work.start
                if self._reuse:
                    if work.tokens is not None:
                        self._reuse.admitted(request, work, last)
                    self._reuse.repeats.compute(work)
                request.starts = (work.start, *request.starts[: self.profile.in_flight - 1])
                self._ran(request, work.start + work.length)
        self.for_shadow(event)

    def _ran(self, request: Request, end: int) -> None:
        if end > request.reached:
            request.reached = end
        if end > request.furthest:
            request.furthest, self.last.advanced = end, True
        phase = Phase.DECODE if end >= request.call.context else Phase.PREFILL
        if phase is not request.phase:
            request.on_worker = self.last.changed_rights = True
            self._latest_on_worker[request.name] = request
            self.transfers.unused_loads.discard(request)
            if request.is_runnable:
                self._move(request, phase)

    def _deliver(self, name: str) -> None:
        # Where an engine reuses names, a delivery is for the oldest use that is owed one.
        request = self.latest_request.get(name)
        for use in self._unsettled_uses.get(name, ()):
            if use.phase is Phase.ENDED and not use.deliveries:
                request = use
                break
        if request:
            request.deliveries += 1
        self.last.delivered.append((name, request))

    def _sampled(self, event: Sampled) -> None:
        self.last.is_answered = True
        for name, tokens in event.tokens.items():
            self.latest_request[name].sampled += tokens
            if self._reuse and tokens:
                self._reuse.repeats.begin_answer(self.latest_request[name])
            if len(tokens) > 1:
                self.last.accepted_drafts += len(tokens) - 1
        if self.shadow:
            bad_reads, clashes = self.shadow.play(event.tokens)
            if bad_reads or clashes:
                self.last.bad_reads += tuple(bad_reads)
                self.last.clashes += tuple(clashes)
            if self.shadow.unzeroed:
                self.last.unzeroed += tuple(self.shadow.unzeroed)
            if self.shadow.lost_hits:
                self.last.lost_hits += tuple(self.shadow.lost_hits)

    def _acquired(self, event: Acquired) -> None:
        counts = self._acquisitions.setdefault(event.pool, {})
        self.last.acquired += len(event.units)
        for unit in event.units:
            counts[unit] = counts.get(unit, 0) + 1
            self.acquired_after[event.pool, unit] = self.decisions
        if self._reuse:
            self._reuse.acquired(event, self.last)
        if event.are_new:
            self.last.freed -= len(event.units)
            self._evicted(Evicted(event.units, are_reused=True))

    def _released(self, event: Released) -> None:
        counts = self._acquisitions.setdefault(event.pool, {})
        self.last.freed += len(event.units)
        for unit in event.units:
            if counts.get(unit):
                counts[unit] -= 1
            else:
                self.last.over_released += ((event, unit),)
        if self._reuse:
            self._reuse.released([unit for unit in event.units if not counts.get(unit)])

    def _free_called(self, event: FreeCalled) -> None:
        ending = (self.latest_request.get(event.name), event.sequence)
        if ending in self._freed and not event.held_blocks:
            self.last.repeated_frees += (event,)
        self._freed.add(ending)

    def _loading(self, event: Loading) -> None:
        request = self.latest_request[event.name]
        self.transfers.begin_load(request)
        self.loads_in_vain += request.has_awaited_load
        request.has_awaited_load = True
        last, under_way = self.last, len(self.transfers.loading)
        last.loads_begun += 1
        last.excesses += tuple(limits.of_load(self.profile, request, last.loads_begun, under_way))
        if request.phase is not Phase.ENDED:
            self._move(request, Phase.WAITING)

    def _output(self, event: Output) -> None:
        last, child = self.last, event.child
        if not (call := self.latest_call.get(event.id)):
            last.strays += (event,)
            return
        earlier = call.outputs[child].tokens if child in call.outputs else ()
        new, was_open = event.tokens[len(earlier) :], call.is_open
        has_request = was_open and child < len(call.requests)
        last.answers.append(
            Answer(
                call,
                event,
                was_open,
                earlier,
                call.now_asked,
                call.context,
                call.answered_tokens,
                has_request and call.requests[child].take_sampled(new),
                call.made_up(event, len(earlier)) if self.profile.makes_up_tokens else (),
                call.answered >= len(call.inputs) - 1,
                call.answered,
            )
        )
        if new:
            last.advanced = True
        call.outputs[child] = event._replace(prompt=None) if event.prompt else event
        if self._reuse and has_request and event.reason:
            self._reuse.repeats.end_answer(call.requests[child], event)
        if event.finished:
            call.endings += 1
        elif event.reason and call.add.resumable:
            call.close_answer(event.tokens)
            phase = Phase.AWAITING if call.answered >= len(call.inputs) else Phase.WAITING
            for request in call.requests:
                if request.phase is not Phase.ENDED:
                    self._move(request, phase)

    def _received(self, event: Received) -> None:
        self.last.received += (event,)

    def _failed(self, event: Failed) -> None:
        self.last.failure = event


_HANDLERS: dict[type, Callable[[Ledger, Any], None]] = {
    Called: Ledger._called,
    Published: Ledger._published,
    Clearing: Ledger._clearing,
    Cleared: Ledger._cleared,
    EncoderCleared: Ledger._encoder_cleared,
    Admitted: Ledger._admitted,
    Ended: Ledger._ended,
    Preempted: Ledger._preempted,
    Deciding: Ledger._deciding,
    IdsTaken: Ledger._ids_taken,
    Executed: Ledger._executed,
    Sampled: Ledger._sampled,
    Acquired: Ledger._acquired,
    Evicted: Ledger._evicted,
    Released: Ledger._released,
    FreeCalled: Ledger._free_called,
    Loading: Ledger._loading,
    Output: Ledger._output,
    Received: Ledger._received,
    Failed: Ledger._failed,
    **connector_events.HANDLERS,
}
