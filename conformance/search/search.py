"""Check generated examples for a time, past each finding, and report every distinct one."""

from collections.abc import Callable, Collection
from typing import Self

from conformance.check.violations import Signature, Violation
from conformance.drive.setup import Setup
from conformance.errors import EngineLost, SettingsRefused, StandInFault, StartCrashed
from conformance.findings.results import Finding
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.experiments import AGAIN, ALONE, PLAIN_ANSWERS, PLAIN_HITS
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, CRASHES, sighting_of, start_for
from conformance.search.loop import ExampleLoop
from conformance.search.plan import Plan
from conformance.trace.model import Trace
from conformance.triage.baseline import Baseline
from conformance.triage.fixtures import compare_fixtures
from conformance.triage.proofs import Proofs
from conformance.triage.sightings import SightingTriage

# Running requests again alone takes as long as the example, and a plain engine takes a start.
_ALONE_EVERY, _PLAIN_ENGINE_EVERY = 3, 3


class Search(ExampleLoop):
    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        on_progress: Callable[[Self], None] = lambda _: None,
        baseline: Baseline | None = None,
    ) -> None:
        super().__init__(engine, plan, on_progress, baseline)
        self._triage = SightingTriage(
            engine,
            self.result,
            plan.known,
            plan.pinned,
            plan.shrink_seconds,
            baseline,
            self._report,
            plan.deployed_sizes,
        )
        self._proofs = Proofs(engine, plan.known, baseline, self._triage.note)
        self._proved_on: Setup | None = None

    def _replay_earlier(self, trace: Trace) -> bool:
        try:
            start_for(self._engine, trace)
            (run := RemoteRun(self._engine)).play(trace.ops)
            run.drain()
            self._note_sightings(run, is_urgent=True)
        except CRASHES as crash:
            self._triage.note(sighting_of(crash), self._trace_of(trace.ops))
        except CANNOT_RUN as error:
            if not (
                isinstance(error, SettingsRefused) and self._note_refusal(error, self._trace_of(()))
            ):
                why = str(error).partition("\n")[0]
                self.result.notes.append(f"an earlier trace could not be replayed: {why}")
                return False
        return True

    def _before_example(self) -> None:
        if self._engine.setup != self._proved_on:
            self._proved_on = self._engine.setup
            self._proofs.prove(self.result)
            self._rota.start_current()

    def _experiments(self) -> Collection[str]:
        is_first = self._is_new_engine
        due = {
            AGAIN: True,
            ALONE: is_first or self.examples % _ALONE_EVERY == 0,
            PLAIN_ANSWERS: is_first and self._rota.started % _PLAIN_ENGINE_EVERY == 0,
            PLAIN_HITS: is_first and self._rota.room == "ample",
        }
        return set(filter(due.__getitem__, due))

    def _note_example(self, run: RemoteRun, trace: Trace) -> None:
        self._note_sightings(run)
        self._triage.judge_sightings()

    def _note_sightings(self, run: RemoteRun, is_urgent: bool = False) -> None:
        # Triage starts other engines, so every trace is made before any is noted.
        roots = [sighting for sighting in run.sightings.values() if not sighting.follows]
        for sighting, trace in [(each, self._trace_of(each.ops)) for each in roots]:
            self._triage.note(sighting, trace, is_urgent)

    def _note_crash(self, crash: EngineLost | StartCrashed | StandInFault, trace: Trace) -> None:
        if isinstance(crash, StandInFault):
            message, _, stack = str(crash).partition("\n")
            signature = Signature("no-crash", "stand-in", message.partition(":")[0])
            self._triage.note_ours(Finding(Violation(signature, message, detail=stack), trace))
        else:
            self._triage.note(sighting_of(crash), trace)

    def _note_refusal(self, refusal: SettingsRefused, trace: Trace) -> bool:
        return self._triage.note_refusal(trace, refusal)

    def _finish(self) -> None:
        if self._baseline:
            self._report("replaying the fixtures on both builds")
            fixtures = self.plan.fixtures
            compare_fixtures(self._engine, self._baseline, fixtures, self.result, self._triage)
        self._triage.judge_sightings(is_last=True)
