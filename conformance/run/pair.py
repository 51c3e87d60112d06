"""A run on two engines. Each has a ledger of its own, and every invariant is checked on both.

Operations go to the decode engine, unless they name the prefill engine.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from conformance.check.invariants import progress
from conformance.check.ledger import Ledger
from conformance.check.monitor import Monitor
from conformance.check.pair import Pair
from conformance.check.violations import Violation
from conformance.findings.timeline import Row
from conformance.observation.events import Observation
from conformance.observation.facts import CUMULATIVE
from conformance.observation.snapshot import Census, joined
from conformance.observation.tokens import Tokens
from conformance.run import situations
from conformance.run.run import Run
from conformance.run.timeline import side_by_side
from conformance.trace.ops import (
    STEP,
    Abort,
    AbortPrefill,
    Add,
    DelayMessages,
    DeliverMessages,
    Finish,
    HandOver,
    Op,
    StepPrefill,
    Transfer,
    Wait,
    tokens_of,
)

_Do = Callable[[Op], None]
_DECODE, _PREFILL = range(2)


class PairRun(Run):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._decode = self.monitor
        self._engine.turn_to(_PREFILL)
        self._prefill = Monitor(self.profile, self._engine.whole_snapshot(), "/prefill")
        self._engine.turn_to(_DECODE)
        self.pair = Pair(self._prefill.ledger, self.ledger)
        self.unhanded: dict[str, tuple[Add, Tokens]] = {}

    def settle(self) -> None:
        pair = self.pair
        self._compile_all()
        while pair.has_work and self._can_go_on():
            self._let_all_go_on(self.apply)
        if not self.stopped:
            self._note(progress.of_pair(pair), needs_drain=True)
        self.stopped |= not self._can_go_on()

    def census(self, after_reset: bool = False) -> Census:
        self._engine.turn_to(_PREFILL)
        of_prefill = super().census(after_reset)
        self._engine.turn_to(_DECODE)
        return joined((of_prefill, super().census(after_reset)))

    def come_to_rest(self) -> None:
        """Records that wait for a time-out are let reach it."""
        super().come_to_rest()
        assert self.profile.pairing
        self.apply(Wait(self.profile.pairing.timeout + 1))
        with self._on_prefill():
            self._pass_fresh_request()

    def _perform(self, op: Op) -> None:
        match op:
            case StepPrefill():
                with self._on_prefill():
                    for _ in range(op.times):
                        self._transition(STEP)
            case AbortPrefill():
                with self._on_prefill():
                    self._transition(Abort(op.id))
            case HandOver():
                self._hand_over(op.id)
            case Wait():
                self._wait(op.seconds)
            case DelayMessages() | DeliverMessages():
                if self.pair.is_delaying == isinstance(op, DeliverMessages):
                    self._transition(op)
            case _:
                super()._perform(op)

    def _add(self, add: Add) -> None:
        if not add.prefill or any(add.id in each.latest_call for each in self._ledgers()):
            # Pushing matches requests by their client's ID, so a proxy never uses one twice.
            self.unhanded.pop(add.id, None)
            super()._add(replace(add, prefill=False))
            return
        prompt = self._prompt_for(add)
        with self._on_prefill():
            plain = replace(add, grammar=False, stop_after=None, outputs=CUMULATIVE)
            self._transition(replace(plain, max_tokens=1), prompt)
        if add.id in self.pair.prefill.latest_call:
            self.unhanded[add.id] = add, prompt

    def _on_every_engine(self, op: Op) -> None:
        """An adapter is not replaced under a request that is between the two."""
        if not any(add.adapter for add, _ in self.unhanded.values()):
            self._transition(op)
            with self._on_prefill():
                self._transition(op)

    def _hand_over(self, name: str) -> None:
        if name not in self.unhanded:
            return
        call = self.pair.prefill.latest_call[name]
        if not self.pair.pushes:
            self._work_while(self.pair.prefill, StepPrefill(), lambda: call.is_open)
        if self.pair.pushes or call.endings:
            self._transition(*self.unhanded.pop(name))

    def _finish(self, finish: Finish) -> None:
        self._hand_over(finish.id)
        if call := self.ledger.latest_call.get(finish.id):
            self._work_while(self.ledger, STEP, lambda: call.is_open and call.is_runnable)

    def _end_transfer(self, op: Transfer) -> None:
        if op.id in self.pair.copying:
            self._transition(op)

    def _wait(self, seconds: int) -> None:
        """Engines step without end, and that is when they send and hear heartbeats."""
        while seconds > 0 and not self.stopped:
            self._perform(STEP)
            self._perform(StepPrefill())
            self._transition(Wait(min(seconds, self.pair.tick)))
            seconds -= self.pair.tick

    def _work_while(self, ledger: Ledger, step: Op, goes_on: Callable[[], bool]) -> None:
        """That engine alone, for as long as it gets on alone."""
        while goes_on() and self._can_go_on():
            if ledger.steps_awaiting_trace < self.profile.in_flight:
                self._perform(step)
            else:
                self._let_all_go_on(self._perform)

    def _let_all_go_on(self, do: _Do) -> None:
        pair = self.pair
        if pair.is_delaying:
            do(DeliverMessages())
        for name in list(pair.copying):
            do(Transfer(name))
        for op in (Wait(pair.tick),) if pair.awaits_clock else (STEP, StepPrefill()):
            do(op)

    def _can_go_on(self) -> bool:
        is_stuck = any(map(progress.is_stuck, self._ledgers()))
        pair = self.pair
        return not (self.stopped or is_stuck or pair.is_deadlocked or pair.copies_for_ever)

    def _ledgers(self) -> tuple[Ledger, Ledger]:
        return self.pair.prefill, self.pair.decode

    @contextmanager
    def _on_prefill(self) -> Iterator[None]:
        self._engine.turn_to(_PREFILL)
        self.monitor, self.ledger = self._prefill, self.pair.prefill
        try:
            yield
        finally:
            self._engine.turn_to(_DECODE)
            self.monitor, self.ledger = self._decode, self.pair.decode

    def _record(self, seen: Observation) -> None:
        super()._record(seen)
        situations.count_on_pair(self.pair, self.ledger, self.reached)
        self.pair.follow(self.ledger)

    def _row(self, op: Op) -> Row | None:
        assert self._rows
        rows = [self._rows(each, op, self._transitions, self._draining) for each in self._ledgers()]
        prefill, decode = rows
        return (
            prefill and decode and side_by_side(prefill, decode, self.ledger is self.pair.prefill)
        )

    def _left_behind(self, ended: Collection[str]) -> list[Violation]:
        found = super()._left_behind(ended)
        with self._on_prefill():
            # It hears the decode engine's names too.
            own = {*self.ledger.latest_request, *self.ledger.latest_call}
            return found + super()._left_behind({*ended, *own})

    def _pass_fresh_request(self) -> None:
        if self.ledger is self.pair.decode:
            super()._pass_fresh_request()
            return
        name = self._fresh_id()
        self._transition(Add(name, prompt=1, max_tokens=1), tokens_of(name, 1))
        while self.ledger.runnable and self._can_go_on():
            self._transition(STEP)
        self.stopped |= not self._can_go_on()
