"""Have Hypothesis drive one machine after another, for as long as there are any."""

from collections.abc import Callable
from random import Random

import hypothesis
import hypothesis.strategies
from hypothesis.errors import FlakyStrategyDefinition
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from conformance.engines import StandInFault
from conformance.findings.violations import Violation
from conformance.run.run import Run
from conformance.trace.ops import Op

_SETTINGS = hypothesis.settings(
    # After ten examples Hypothesis spends most of its time on near copies of earlier ones, which
    # find less than new ones. So runs are that short, and follow one another.
    max_examples=9,
    stateful_step_count=10,
    # No example fails in its eyes: findings are data, and are shrunk as traces.
    phases=[hypothesis.Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


class _Leave(BaseException):
    """Gets out of Hypothesis, which would take an `Exception` for a failure to reproduce."""


class GeneratedRun(Run):
    """A run whose errors are ours or the engine's, and not for Hypothesis to shrink."""

    is_generating = is_held_back = False
    fault: StandInFault | None = None  # it ends this example, and not the search

    def fail(self, violation: Violation) -> None:
        if not self.is_held_back:
            super().fail(violation)

    def apply(self, op: Op) -> None:
        try:
            if not self.is_held_back:
                super().apply(op)
        except Exception as error:
            if self.is_generating and isinstance(error, StandInFault):
                self.fault, self.stopped = error, True
                return
            if self.is_generating:
                raise _Leave from error
            raise


def generate(
    machine: Callable[[Run], RuleBasedStateMachine],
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
        while True:
            is_opening = True
            _run_hypothesis(next_machine, random.getrandbits(64))
    except _Leave as leave:
        if leave.__cause__:
            raise leave.__cause__ from None


def _run_hypothesis(next_machine: Callable[[], RuleBasedStateMachine], seed: int) -> None:
    @hypothesis.seed(seed)
    def factory() -> RuleBasedStateMachine:
        return next_machine()

    try:
        run_state_machine_as_test(factory, settings=_SETTINGS)  # type: ignore[arg-type]
    except FlakyStrategyDefinition as flaky:
        # An example that we cut short drew less than its twin did before.
        cut_short = flaky.__context__
        if isinstance(cut_short, _Leave | KeyboardInterrupt):
            raise cut_short from cut_short.__cause__
        raise


def warm_up() -> None:
    """Hypothesis reads every loaded module for constants when it first draws. That is start-up."""

    @hypothesis.settings(_SETTINGS, max_examples=5)
    @hypothesis.given(hypothesis.strategies.binary(), hypothesis.strategies.integers())
    def draw(drawn: bytes, number: int) -> None: ...

    draw()
