"""What should be true, worked out from our operations and the observed events alone.

Nothing here is copied from a counter or table that an invariant checks.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from conformance.model.requests import Call, Phase, Request
from conformance.model.shadow import Shadow
from conformance.model.transition import Answer, Transition
from conformance.observation.events import (
    Acquired,
    Admitted,
    Deciding,
    Ended,
    Executed,
    Failed,
    FreeCalled,
    IdsTaken,
    Loaded,
    Loading,
    Moved,
    Observation,
    Output,
    Preempted,
    Released,
    Sampled,
)
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Pool, Snapshot
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Abort, Add, Append, Op, Pause, Read, Resume, Step


class Ledger:
    def __init__(self, profile: Profile, empty: Snapshot) -> None:
        self.profile = profile
        self.snapshot = empty
        self.last = Transition(Step(), empty)
        self.calls: list[Call] = []
        self.latest_call: dict[str, Call] = {}
        self.latest_request: dict[str, Request] = {}
        self._latest_on_worker: dict[str, Request] = {}
        # Live requests, and ended ones whose ID is pending. Checks look at no others.
        self.unsettled: list[Request] = []
        self.paused = False
        self.holds_outputs = False
        self.decisions = 0
        self.executed_decision = 0
        self.steps_without_work = 0
        self.steps_without_advance = 0
        self.steps_transferring = 0
        self.shadow = Shadow(profile) if Feature.PROVENANCE in profile.features else None
        # For each pool and unit, the decisions begun when it was last taken.
        self.acquired_after: dict[tuple[str, int], int] = {}
        self._uses: Counter[str] = Counter()
        self._acquisitions: dict[str, dict[int, int]] = {}
        self._freed: set[tuple[Request | None, int]] = set()
        self._decision_carried: tuple[str, ...] = ()

    def live(self) -> list[Request]:
        return [request for request in self.unsettled if request.phase is not Phase.ENDED]

    def label(self, name: str) -> str:
        return self.latest_request[name].label if name in self.latest_request else name

    def holder(self, pool: Pool, name: str) -> Request | None:
        """Where a name is used again, the worker holds for the use that it last saw."""
        on_worker = self._latest_on_worker.get(name) if pool.on_worker else None
        return on_worker or self.latest_request.get(name)

    def record(self, op: Op, tokens: Tokens, seen: Observation) -> None:
        self._settle()
        self.last = Transition(op, self.snapshot, len(seen.events) <= 1)
        self._begin(op, tokens)
        for event in seen.events:
            if handler := _HANDLERS.get(type(event)):
                handler(self, event)
        if self.shadow:
            self.shadow.record(seen.events)
        if not self.last.failure:
            self._complete(op, tokens)
        if seen.snapshot:
            self.snapshot = seen.snapshot

    def _settle(self) -> None:
        pending = self.snapshot.pending_finished
        kept = []
        for request in self.unsettled:
            if request.phase is Phase.ENDED:
                if request.deliveries or request.name not in pending:
                    continue
                request.was_pending = True
            kept.append(request)
        self.unsettled = kept

    def _begin(self, op: Op, tokens: Tokens) -> None:
        last = self.last
        if isinstance(op, Add):
            uses = self._uses[op.id]
            label = f"{op.id}#{uses + 1}" if uses else op.id
            last.call = Call(op, label, tokens, inputs=[op.prompt], asked=[op])
            last.call.reads, last.call.has_lagged = op.reads, not op.reads
            last.legal = self.profile.admits(op.prompt)
        elif isinstance(op, Append):
            last.call = self.latest_call[op.id]
            last.legal = self.profile.admits(op.prompt)
        elif isinstance(op, Read):
            self.latest_call[op.id].reads = True
        elif isinstance(op, Abort):
            self.holds_outputs &= not op.mid_step
            if call := self.latest_call.get(op.id):
                last.call, call.aborted = call, call.aborted or call.is_open
        elif isinstance(op, Step):
            self.holds_outputs = op.hold
            for request in self.unsettled if op.hold else ():
                request.call.has_lagged = True

    def _complete(self, op: Op, tokens: Tokens) -> None:
        """The part of an operation's meaning that holds only once it has returned."""
        call = self.last.call
        if self.last.ended or isinstance(op, Append):
            # What was in the way may be gone, or new work may have come.
            self.steps_without_work = self.steps_without_advance = self.steps_transferring = 0
        if isinstance(op, Step):
            self._count_step()
        elif isinstance(op, Pause | Resume):
            self.paused = isinstance(op, Pause)
        elif call and isinstance(op, Add):
            self._uses[op.id] += 1
            self.calls.append(call)
            self.latest_call[op.id] = call
        elif call and isinstance(op, Append):
            call.inputs.append(len(tokens))
            call.asked.append(op.continuing(call.add))
            call.appended += tokens
            for request in call.requests:
                if request.phase is Phase.AWAITING:
                    request.phase = Phase.WAITING

    def _count_step(self) -> None:
        last = self.last
        moved = last.advanced or bool(last.ended)
        if moved or self.paused:
            self.steps_transferring = 0
        elif last.before.is_transferring:
            self.steps_transferring += 1
            self.steps_without_work = 0
            return
        if self.paused or not any(request.is_runnable for request in self.unsettled):
            self.steps_without_work = self.steps_without_advance = 0
            return
        self.steps_without_work = 0 if moved or last.ran else self.steps_without_work + 1
        self.steps_without_advance = 0 if moved else self.steps_without_advance + 1

    def _admitted(self, event: Admitted) -> None:
        call = self.last.call
        assert call, "vLLM admitted a request outside an add"
        label = f"{call.label}/{len(call.requests)}" if call.add.n > 1 else call.label
        request = self.latest_request[event.name] = Request(event.name, label, call, self.decisions)
        call.requests.append(request)
        self.unsettled.append(request)

    def _ended(self, event: Ended) -> None:
        for request in self.unsettled:
            if request.name == event.name and request.phase is not Phase.ENDED:
                request.ended_while, request.phase = request.phase, Phase.ENDED
                request.ended_by, request.ended_after = event.reason, self.decisions
                self.last.ended.append(request)
                return

    def _preempted(self, event: Preempted) -> None:
        request = self.latest_request[event.name]
        request.reached = 0
        request.preemptions += 1
        if request.phase is not Phase.ENDED:
            request.phase = Phase.PREEMPTED
        self.last.preempted.append(request)

    def _deciding(self, _: Deciding) -> None:
        self.decisions += 1
        self.last.decided = True

    def _ids_taken(self, event: IdsTaken) -> None:
        self.last.ids_taken_by = event.by

    def _executed(self, event: Executed) -> None:
        # One decision is one delivery, however many executions it feeds.
        carried = self._decision_carried if self.executed_decision == self.decisions else ()
        self.executed_decision, self._decision_carried = self.decisions, event.finished
        for name in event.finished:
            if name not in carried:
                self._deliver(name)
        for rank, told in enumerate(event.told_to_ranks):
            self.last.untold_ranks += [(n, rank) for n in event.finished if n not in told]
        self.last.ran |= bool(event.work)
        for work in event.work:
            request = self.latest_request[work.name]
            if request.admitted_after == self.decisions:
                # A decision that lasts several steps is still running an earlier use of the name.
                continue
            self.last.work.append(work)
            request.on_worker, request.has_load = True, False
            self._latest_on_worker[work.name] = request
            end = work.start + work.length
            request.reached = max(request.reached, end)
            if end > request.furthest:
                request.furthest, self.last.advanced = end, True
            if request.is_runnable:
                request.phase = Phase.DECODE if end >= request.call.context else Phase.PREFILL

    def _deliver(self, name: str) -> None:
        # Where an engine reuses names, a delivery is for the oldest use that is owed one.
        owed = (
            request
            for request in self.unsettled
            if request.name == name and request.phase is Phase.ENDED and not request.deliveries
        )
        request = next(owed, None) or self.latest_request.get(name)
        if request:
            request.deliveries += 1
        self.last.delivered.append((name, request))

    def _sampled(self, event: Sampled) -> None:
        for name, tokens in event.tokens.items():
            self.latest_request[name].sampled += tokens

    def _acquired(self, event: Acquired) -> None:
        counts = self._acquisitions.setdefault(event.pool, {})
        for unit in event.units:
            counts[unit] = counts.get(unit, 0) + 1
            self.acquired_after[event.pool, unit] = self.decisions

    def _released(self, event: Released) -> None:
        counts = self._acquisitions.setdefault(event.pool, {})
        for unit in event.units:
            if counts.get(unit):
                counts[unit] -= 1
            else:
                self.last.over_released.append((event, unit))

    def _free_called(self, event: FreeCalled) -> None:
        ending = (self.latest_request.get(event.name), event.sequence)
        if ending in self._freed and not event.held_blocks:
            self.last.repeated_frees.append(event)
        self._freed.add(ending)

    def _loading(self, event: Loading) -> None:
        request = self.latest_request[event.name]
        request.is_loading, request.has_load, request.phase = True, True, Phase.WAITING

    def _loaded(self, event: Loaded) -> None:
        self.latest_request[event.name].is_loading = False

    def _moved(self, event: Moved) -> None:
        self.last.moved.append(event)

    def _output(self, event: Output) -> None:
        if not (call := self.latest_call.get(event.id)):
            self.last.strays.append(event)
            return
        earlier = call.outputs[event.child].tokens if event.child in call.outputs else ()
        was_sampled = False
        if call.is_open and event.child < len(call.requests):
            was_sampled = call.requests[event.child].take_sampled(event.tokens[len(earlier) :])
        was_open, answered = call.is_open, call.answered_tokens
        stood = (call.now_asked, call.context, answered, was_sampled, call.before_answer)
        self.last.answers.append(Answer(call, event, was_open, earlier, *stood))
        self.last.advanced |= len(event.tokens) > len(earlier)
        call.outputs[event.child] = event
        call.endings += event.finished
        if call.add.resumable and event.reason and not event.finished:
            call.close_answer(event.tokens)
            phase = Phase.AWAITING if call.answered >= len(call.inputs) else Phase.WAITING
            for request in call.requests:
                if request.phase is not Phase.ENDED:
                    request.phase = phase

    def _failed(self, event: Failed) -> None:
        self.last.failure = event


_HANDLERS: dict[type, Callable[[Ledger, Any], None]] = {
    Admitted: Ledger._admitted,
    Ended: Ledger._ended,
    Preempted: Ledger._preempted,
    Deciding: Ledger._deciding,
    IdsTaken: Ledger._ids_taken,
    Executed: Ledger._executed,
    Sampled: Ledger._sampled,
    Acquired: Ledger._acquired,
    Released: Ledger._released,
    FreeCalled: Ledger._free_called,
    Loading: Ledger._loading,
    Loaded: Ledger._loaded,
    Moved: Ledger._moved,
    Output: Ledger._output,
    Failed: Ledger._failed,
}
