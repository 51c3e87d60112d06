"""A run on data-parallel ranks. Every invariant is checked on each, with a ledger of its own.

A rank takes no input while it waits in a collective. So before a request's own operation, the other
ranks are let go on until its rank is free. Only a pause may reach the ranks at different times.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from conformance.check.invariants import output_isolation, progress, rank_agreement
from conformance.check.ledger import Ledger
from conformance.check.monitor import Monitor
from conformance.check.ranks import Ranks
from conformance.check.requests import Phase
from conformance.check.violations import Violation
from conformance.errors import Unsupported
from conformance.findings.timeline import Row
from conformance.observation.calls import FROM_OPERATOR
from conformance.observation.events import Excused, Observation
from conformance.observation.ranks import READY
from conformance.observation.tokens import Tokens
from conformance.run import situations
from conformance.run.run import LoneRun, Run
from conformance.run.timeline import of_ranks
from conformance.trace.ops import (
    STEP,
    Abort,
    Add,
    CallMethod,
    DelayMessages,
    Deliver,
    DeliverMessages,
    FailCopy,
    Named,
    Op,
    Read,
    Resume,
    Step,
    Transfer,
    as_call,
)
from conformance.trace.surface import CALLS

_STEPS_IN_A_PAUSE = 400


class RanksRun(Run):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._monitors = [self.monitor]
        for rank in range(1, self.profile.ranks):
            self._engine.turn_to(rank)
            self._monitors.append(Monitor(self.profile, self._engine.whole_snapshot()))
        self.ranks = Ranks([each.ledger for each in self._monitors])
        self.is_delaying = False
        self._acted: set[int] = set()  # in the latest transition
        self.turn_to(0)

    def turn_to(self, rank: int) -> None:
        """`ledger` is that rank's, until an operation names a request on another."""
        self.rank, self.monitor = rank, self._monitors[rank]
        self.ledger = self.monitor.ledger

    def ledger_of(self, name: str) -> Ledger:
        return self.ranks.ledgers[self.ranks.homes.get(name, self.rank)]

    def settle(self) -> None:
        ranks, ledgers = self.ranks, self._ledgers()
        if self.is_delaying:
            self.apply(DeliverMessages())
        if any(ledger.paused for ledger in ledgers) or ranks.pause:
            self.apply(Resume())
        for rank in range(len(ledgers)):
            self.turn_to(rank)
            self._compile_all()
        while self._can_go_on():
            awaiting = (r.call for each in ledgers for r in each.in_phase[Phase.AWAITING])
            if session := next((call for call in awaiting if call.is_open), None):
                self.apply(Abort(session.facts.id))
            elif ranks.is_at_rest and not any(e.runnable or e.holds_outputs for e in ledgers):
                break
            else:
                self._step_on(self.apply)
        self.stopped |= not self._can_go_on()
        for ledger in ledgers:
            for call in [call for call in ledger.latest_call.values() if call.has_unread]:
                self.apply(Read(self.client_of(call)))
        self.apply(DeliverMessages())

    def lone_runs(self, most: int = output_isolation.MOST_RUN_ALONE) -> list[LoneRun]:
        found = []
        for rank in range(self.profile.ranks):
            self.turn_to(rank)
            found += super().lone_runs(most)
        return found

    def _perform(self, op: Op) -> None:
        if isinstance(op, Add | Step | Deliver) and (op.rank or 0) >= self.profile.ranks:
            raise Unsupported(f"this engine has no data-parallel rank {op.rank}")
        match op:
            case Deliver():
                if (op.link, op.rank) in self.ranks.seen.in_transit:
                    self._transition(op)
            case DelayMessages() | DeliverMessages():
                self.is_delaying = isinstance(op, DelayMessages)
                self._transition(op)
            case Add() | Step():
                super()._perform(op)
            case _:
                if isinstance(op, Named):
                    self.turn_to(self.ranks.homes.get(op.id, self.rank))
                    self._let_listen([self.rank])
                else:
                    self._await_answer()
                    self.turn_to(0 if isinstance(op, FailCopy) else self.rank)
                super()._perform(op)

    def _add(self, add: Add) -> None:
        # The balancer would spread its children, and one ledger follows a whole request.
        add = replace(add, rank=0) if add.n > 1 and add.rank is None else add
        wanted = range(self.profile.ranks) if add.rank is None else [add.rank]
        self._let_listen(wanted)
        if any(each.rejects_adds and each.holds_outputs for each in self._ledgers()):
            # A refusal comes after the outputs that are held.
            self._let_listen(wanted, steps=True)
        self.turn_to(add.rank or 0)
        super()._add(add)
        self.turn_to(self.ranks.homes.get(add.id, self.rank))

    def _call_method(self, op: CallMethod) -> None:
        is_busy = any(e.unsettled or e.is_transferring for e in self._ledgers())
        if not (is_busy and CALLS[op.method].when.endswith("at rest")):
            super()._call_method(op)

    def _await_answer(self) -> None:
        """An operator makes one call at a time."""
        while self.ranks.seen.is_calling and self._can_go_on():
            self._step_on(self._perform)
        self._let_listen(range(self.profile.ranks))

    def _let_listen(self, wanted: Iterable[int], steps: bool = False) -> None:
        """Let the others go on, until these ranks are free and have had the operator's call."""
        if steps:
            self._transition(STEP)
        while self._can_go_on():
            ranks, in_transit = self.ranks.seen[:2]
            if called := [rank for rank in wanted if (FROM_OPERATOR, rank) in in_transit]:
                self._transition(Deliver(FROM_OPERATOR, called[0]))
            elif not any(ranks[rank].is_blocked for rank in wanted):
                return
            elif ready := [rank for rank, state in enumerate(ranks) if state.at == READY]:
                self._transition(Step(rank=ready[0]))
            else:
                self._transition(Deliver(*in_transit[0]))
        self.stopped = True

    def _step_on(self, do: Callable[[Op], None]) -> None:
        awaited = [
            request.call.facts.id
            for ledger in self._ledgers()
            if ledger.steps_awaiting_trace >= self.profile.in_flight
            for request in ledger.transfers.awaited
        ]
        first: list[Op] = [DeliverMessages()] if self.is_delaying else []
        for op in first + list(map(Transfer, dict.fromkeys(awaited))):
            # Each may need other transitions first.
            (self._perform if do == self._transition else do)(op)
        do(STEP)
        self.stopped |= not self._can_go_on()

    def _can_go_on(self) -> bool:
        ranks = self.ranks
        is_stuck = ranks.is_deadlocked or any(map(progress.is_stuck, self._ledgers()))
        # What a pause waits for may itself be stuck, and no step of a paused rank is counted.
        # With no pause, `progress` must have had the time to speak first.
        patience = _STEPS_IN_A_PAUSE if ranks.pause else 2 * self.ledger.transfers.patience
        is_stuck |= ranks.is_overdue and (not ranks.has_work or max(ranks.calm_steps) > patience)
        return not (self.stopped or is_stuck or (ranks.seen.is_calling and ranks.is_at_rest))

    def _ledgers(self) -> tuple[Ledger, ...]:
        return tuple(self.ranks.ledgers)

    def _observe(self, op: Op, tokens: Tokens) -> None:
        rank, self._acted = self.rank, set()
        self._engine.turn_to(rank)
        self.ranks.begin(as_call(op), op.rank if type(op) is Add else None)
        super()._observe(op, tokens)
        self.turn_to(rank)
        if not self.stopped:
            self._note(rank_agreement.check(self.ranks))
        # No ledger knows of such a request.
        self.stopped |= bool(self.ranks.strays)

    def _follow(self, seen: Observation) -> None:
        self.turn_to(seen.rank)
        self._acted.add(seen.rank)
        part = seen
        if not self.ranks.admits(seen):
            part = seen._replace(events=seen.events[:1])
        elif self.ranks.is_excused(seen):
            part = seen._replace(events=(*seen.events, Excused()))
        super()._follow(part)
        self.ranks.follow(part)
        if seen.ranks:
            self.ranks.end(seen.ranks)
            situations.count_on_ranks(self.ranks, self.reached)

    def _row(self, op: Op) -> Row | None:
        assert self._rows
        rows = [self._rows(each, op, self._transitions, self._draining) for each in self._ledgers()]
        return of_ranks(list(filter(None, rows)), self._acted) if all(rows) else None

    def _left_behind(self, ended: Collection[str]) -> list[Violation]:
        ledgers, found = self._ledgers(), []
        names = {name for each in ledgers for name in (*each.latest_request, *each.latest_call)}
        for rank in range(len(ledgers)):
            self.turn_to(rank)
            self._engine.turn_to(rank)
            found += super()._left_behind(names)
        return found

    def _pass_fresh_request(self) -> None:
        rank = self.rank
        self.apply(Add(self._fresh_id(), prompt=1, max_tokens=1, rank=rank))
        self.settle()
        self.turn_to(rank)
        self._engine.turn_to(rank)
