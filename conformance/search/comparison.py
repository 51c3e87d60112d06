"""Run generated examples on a build and on its baseline, and report how the two differ."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Self

from conformance.errors import EngineLost, SettingsRefused, StandInFault, StartCrashed
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.experiments import AGAIN
from conformance.run.remote import RemoteRun
from conformance.run.transcript import Transcript
from conformance.search.loop import ExampleLoop
from conformance.search.plan import Plan
from conformance.trace.model import Trace
from conformance.triage.baseline import Baseline
from conformance.triage.two_builds import MOST_KINDS, TwoBuilds

# Only one build at a time has the device, and loading the other takes minutes.
_BATCH_ON_DEVICE = 200


class Comparison(ExampleLoop):
    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        on_progress: Callable[[Self], None],
        baseline: Baseline,
    ) -> None:
        super().__init__(engine, plan, on_progress, baseline)
        self.result.baseline = baseline.version
        self._builds = TwoBuilds(
            engine,
            baseline,
            self.result,
            plan.pinned,
            plan.shrink_seconds,
            plan.known.accepted,
            self._report,
        )
        self._waiting: list[tuple[Trace, Transcript]] = []
        self._refusals: set[str] = set()

    def _replay_earlier(self, trace: Trace) -> bool:
        self._builds.replay(trace)
        return True

    def _experiments(self) -> Collection[str]:
        return {AGAIN}

    def _note_example(self, run: RemoteRun, trace: Trace) -> None:
        self._waiting.append((trace, self._builds.transcript_of(run)))
        if self.result.backend != "gpu" or len(self._waiting) >= _BATCH_ON_DEVICE:
            self._compare_waiting()

    def _note_crash(self, crash: EngineLost | StartCrashed | StandInFault, trace: Trace) -> None:
        if isinstance(crash, StandInFault):
            raise crash
        self._builds.replay(trace)

    def _note_refusal(self, refusal: SettingsRefused, trace: Trace) -> bool:
        before = len(self.result.differences)
        if self.result.backend != "gpu" or refusal.reason not in self._refusals:
            self._refusals.add(refusal.reason)
            self._builds.replay(trace)
        return len(self.result.differences) > before

    def _finish(self) -> None:
        self._compare_waiting()
        self.result.skipped = {}

    def _compare_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._builds.compare(waiting)
        if len(self.result.differences) >= MOST_KINDS:
            self._add_notes(
                [f"it stopped at {MOST_KINDS} kinds of difference, and there may be more"]
            )
            self.plan = replace(self.plan, seconds=0)
