"""Have Hypothesis drive one machine after another, for as long as there are any."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, Concatenate, ParamSpec

import hypothesis
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from conformance.errors import EngineLost, StandInFault
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.in_engine_server import Action, Tracing
from conformance.run.remote import RemoteRun
from conformance.search import moves, seeded
from conformance.search.client import Client
from conformance.trace.ops import fresh_ids

_P = ParamSpec("_P")
RULES_IN_AN_EXAMPLE = 10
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


class Mover:
    """What a machine's rules talk to. Each move is made beside the engine, by a `Client`."""

    def __init__(self, queue: Callable[[Action], None]) -> None:
        self._queue = queue
        self.new_id = fresh_ids().__next__

    def move(
        self, move: Callable[Concatenate[Client, _P], object], *arguments: _P.args, **_: _P.kwargs
    ) -> None:
        self._queue(partial(moves.play, move, arguments))


class GeneratedRun(RemoteRun, Mover):
    """A run for a machine that may ask about the engine between two moves."""

    is_generating = is_held_back = False
    fault: StandInFault | EngineLost | None = None  # it ends this example, and not the search

    def __init__(self, engine: SupervisedEngine, tracing: Tracing | None = None) -> None:
        RemoteRun.__init__(self, engine, tracing=tracing)
        Mover.__init__(self, self.queue)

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


def generate_ahead(
    machine: Callable[[Mover], RuleBasedStateMachine],
    next_run: Callable[[], GeneratedRun | None],
    random: Random,
) -> None:
    """For a machine that asks nothing: each example is drawn while the engine runs the last."""
    drawn: list[Action] | None = None

    def next_machine(is_opening: bool) -> RuleBasedStateMachine:
        nonlocal drawn
        if drawn is not None:
            if (run := next_run()) is None:
                raise _Leave
            for action in drawn:
                run.queue(action)
            run.send_ahead()
        drawn = None if is_opening else []
        return machine(Mover(([] if drawn is None else drawn).append))

    _drive(next_machine, random)


def generate(
    machine: Callable[[GeneratedRun], RuleBasedStateMachine],
    next_run: Callable[[], GeneratedRun | None],
    random: Random,
) -> None:
    """`next_run` deals with the run before, and gives the next one or None."""
    run: GeneratedRun | None = None
    was_skipped = False

    def next_machine(is_opening: bool) -> RuleBasedStateMachine:
        nonlocal run, was_skipped
        if run:
            run.is_generating = run.is_held_back = False
        if (run := run if was_skipped else next_run()) is None:
            raise _Leave
        # A run that is held back ignores this example, and serves the one after.
        run.is_held_back = was_skipped = is_opening
        run.is_generating = True
        return machine(run)

    _drive(next_machine, random)


def _drive(next_machine: Callable[[bool], RuleBasedStateMachine], random: Random) -> None:
    """Each Hypothesis run opens with the same, simplest example, which would teach us nothing."""
    is_opening = False

    def factory() -> RuleBasedStateMachine:
        nonlocal is_opening
        was_opening, is_opening = is_opening, False
        try:
            return next_machine(was_opening)
        except Exception as error:
            raise _Leave from error

    try:
        with seeded.drawing_from(random):
            while True:
                is_opening = True
                run_state_machine_as_test(factory, settings=_SETTINGS)  # type: ignore[arg-type]
    except _Leave as leave:
        if leave.__cause__:
            raise leave.__cause__ from None
