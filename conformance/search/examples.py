"""Have Hypothesis drive one machine after another, for as long as there are any."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, Concatenate, ParamSpec

import hypothesis
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from conformance.engines import EngineLost, StandInFault
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.beside import Action
from conformance.run.remote import RemoteRun
from conformance.search import moves, seeded
from conformance.search.client import Client
from conformance.trace.ops import fresh_ids

_P = ParamSpec("_P")
RULES_IN_AN_EXAMPLE = 10
# Making a move takes several times as long as drawing one, so this keeps the engine busy meanwhile.
_SEND_AFTER_MOVES = (2, 8)
_SETTINGS = hypothesis.settings(
    # Hypothesis remembers every example of a run, so runs are short, and follow one another.
    max_examples=100,
    stateful_step_count=RULES_IN_AN_EXAMPLE,
    # No example fails in its eyes: findings are data, and are shrunk as traces.
    phases=[hypothesis.Phase.generate],
    backend=seeded.BACKEND,
    database=None,
    derandomize=False,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


class _Leave(BaseException):
    """Gets out of Hypothesis, which would take an `Exception` for a failure to reproduce."""


class GeneratedRun(RemoteRun):
    """A run for a machine to drive."""

    is_generating = is_held_back = False
    fault: StandInFault | EngineLost | None = None  # it ends this example, and not the search

    def __init__(self, engine: SupervisedEngine) -> None:
        super().__init__(engine)
        self._moves = 0
        self.new_id = fresh_ids().__next__

    def move(
        self, move: Callable[Concatenate[Client, _P], object], *arguments: _P.args, **_: _P.kwargs
    ) -> None:
        self.queue(partial(moves.play, move, arguments))
        if self.is_generating and not (self.is_held_back or self.fault):
            self._moves += 1
            if self._moves in _SEND_AFTER_MOVES:
                self.send_ahead()

    def queue(self, action: Action) -> None:
        if not self.is_held_back:
            super().queue(action)

    def call(self, action: Action | None = None) -> Any:
        """While a search generates, errors are ours or the engine's, and not for Hypothesis."""
        try:
            return None if self.is_held_back or self.fault else super().call(action)
        except Exception as error:
            if not self.is_generating:
                raise
            if not isinstance(error, StandInFault | EngineLost):
                raise _Leave from error
            self.fault = error
            return None


def generate(
    machine: Callable[[GeneratedRun], RuleBasedStateMachine],
    next_run: Callable[[], GeneratedRun | None],
    random: Random,
) -> None:
    """`next_run` deals with the run before, and gives the next one or None."""
    run: GeneratedRun | None = None
    is_opening = was_skipped = False

    def next_machine() -> RuleBasedStateMachine:
        nonlocal run, is_opening, was_skipped
        if run:
            run.is_generating = run.is_held_back = False
        try:
            run = run if was_skipped else next_run()
            if run is None:
                raise _Leave
            # Each Hypothesis run opens with the same, simplest example, which would teach us
            # nothing. A run that is held back ignores it, and serves the example after.
            run.is_held_back = was_skipped = is_opening
            run.is_generating, is_opening = True, False
            return machine(run)
        except Exception as error:
            raise _Leave from error

    try:
        with seeded.drawing_from(random):
            while True:
                is_opening = True
                run_state_machine_as_test(next_machine, settings=_SETTINGS)  # type: ignore[arg-type]
    except _Leave as leave:
        if leave.__cause__:
            raise leave.__cause__ from None
