"""Run the machine for a time, past each finding, and report every distinct one."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random

import hypothesis
from hypothesis.errors import FlakyStrategyDefinition
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from conformance import invariants
from conformance.engines.supervised import SupervisedEngine
from conformance.findings import Finding, Result, Signature
from conformance.invariants import reach
from conformance.machines.engines import EngineRota
from conformance.machines.lifecycle import Lifecycle
from conformance.machines.shrink import shrink
from conformance.replay import finding_from
from conformance.run import Run, Sighting
from conformance.trace.model import Settings, Trace
from conformance.trace.ops import Op

# Running requests again alone takes as long as the example, so only some examples do it.
_COMPARE_OUTPUTS_EVERY = 3
_HYPOTHESIS = hypothesis.settings(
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


@dataclass(frozen=True)
class Plan:
    model: str
    seconds: float
    seed: int
    pinned: Settings = field(default_factory=dict)
    front: str | None = None
    known: Mapping[Signature, str] = field(default_factory=dict)
    shrink_seconds: float = 60.0


class _Leave(BaseException):
    """Gets out of Hypothesis, which would take an `Exception` for a failure to reproduce."""


class _RunUnderHypothesis(Run):
    def apply(self, op: Op) -> None:
        try:
            super().apply(op)
        except Exception as error:
            raise _Leave from error


class Search:
    machine: Callable[[Run], RuleBasedStateMachine] = Lifecycle

    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        on_progress: Callable[["Search"], None] = lambda _: None,
    ) -> None:
        self.plan = plan
        self.result = Result(engine.build.version, engine.build.backend, plan.model)
        self.activity = "starting"
        self.examples = 0
        self.is_over = False
        self._engine = engine
        self._on_progress = on_progress
        self._random = Random(plan.seed)
        self._findings: dict[Signature, Finding] = {}
        self._reached = Counter(dict.fromkeys(reach.EXPECTED, 0))
        self._run: Run | None = None

    def run(self) -> Result:
        plan, engine = self.plan, self._engine
        fronts = (plan.front,) if plan.front else engine.build.fronts
        settings_seed = self._random.getrandbits(64)
        self._rota = EngineRota(engine, plan.model, fronts, plan.pinned, Random(settings_seed))
        self.result.notes += engine.notes
        self.result.skipped = invariants.skipped(self._rota.first)
        self.result.notes += [
            note for name, note in self._rota.first.altered if name in plan.pinned
        ]
        self.result.reached = self._reached
        self._restart_clock()
        try:
            while True:
                self._run_hypothesis()
        except _Leave as leave:
            if leave.__cause__:
                raise leave.__cause__ from None
        self._reached["engines started"] = self._rota.started
        if self._rota.refused:
            self._reached["settings that vLLM refused"] = self._rota.refused
        return self.result

    def _run_hypothesis(self) -> None:
        # A function, since the seed is kept as an attribute, which a method cannot take.
        @hypothesis.seed(self._random.getrandbits(64))
        def factory() -> RuleBasedStateMachine:
            return self._next_machine()

        self._is_first_of_run = True
        try:
            run_state_machine_as_test(factory, settings=_HYPOTHESIS)  # type: ignore[arg-type]
        except FlakyStrategyDefinition as flaky:
            # An example that we cut short drew less than its twin did before.
            cut_short = flaky.__context__
            if isinstance(cut_short, _Leave | KeyboardInterrupt):
                raise cut_short from cut_short.__cause__
            raise

    def _next_machine(self) -> RuleBasedStateMachine:
        try:
            if self._run:
                self._conclude(self._run)
            if self.is_over or self.result.seconds >= self.plan.seconds:
                raise _Leave
            self._rota.start_next()
            self._run = _RunUnderHypothesis(self._engine)
        except Exception as error:
            raise _Leave from error
        if self._is_first_of_run:
            # Every run opens with the same, simplest example. There is nothing to learn from it.
            machine, self._run.stopped = type(self).machine(self._run), True
            self._run, self._is_first_of_run = None, False
            return machine
        return type(self).machine(self._run)

    def _conclude(self, run: Run) -> None:
        self._run = None
        self.examples += 1
        run.drain(compare_outputs=self.examples % _COMPARE_OUTPUTS_EVERY == 0)
        self._rota.spend(run.steps)
        self._reached.update(run.reached)
        self.result.transitions += run.transitions
        starting = self._engine.startup_seconds - self._startup_before
        self.result.seconds += time.monotonic() - self._since - starting
        setup = self._engine.setup
        for sighting in run.sightings.values():
            if not sighting.follows:
                self._note(sighting, Trace(sighting.ops, setup.settings, setup.model, setup.front))
        self._report("searching")
        self._restart_clock()

    def _note(self, sighting: Sighting, trace: Trace) -> None:
        signature = sighting.violation.signature
        if finding := self._findings.get(signature):
            finding.count += sighting.count
            if finding.known_as and len(trace.ops) < len(finding.trace.ops):
                finding.trace, finding.violation = trace, sighting.violation
            return
        finding = self._findings[signature] = finding_from(sighting, trace)
        finding.known_as = self.plan.known.get(signature)
        finding.first_seen_s = self.result.seconds
        self.result.findings.append(finding)
        if not finding.known_as:
            self._report(f"shrinking a {signature.invariant} finding")
            shrink(self._engine, finding, self.plan.pinned, self.plan.shrink_seconds)

    def _restart_clock(self) -> None:
        """Start-up and shrinking are not search time."""
        self._since, self._startup_before = time.monotonic(), self._engine.startup_seconds

    def _report(self, activity: str) -> None:
        self.activity = activity
        self._on_progress(self)
