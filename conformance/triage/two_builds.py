"""Run a trace on a build and on its baseline, and confirm and shrink each kind of difference."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

from conformance.check.violations import Signature
from conformance.errors import SettingsRefused, Unsupported
from conformance.findings.results import COMPARED, Difference, Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server
from conformance.run.experiments import AGAIN, IsDue, Suspicions
from conformance.run.remote import RemoteRun
from conformance.run.replay import CRASHES, start_for
from conformance.run.transcript import Moment, Transcript
from conformance.trace.model import Settings, Trace
from conformance.triage import shrink_passes
from conformance.triage.baseline import Baseline
from conformance.triage.differences import Differ, Divergence
from conformance.triage.shrink import Shrinker

UNSTEADY = "examples that one build ran in two ways"
BEYOND_BASELINE = "examples that the baseline could not run to their end"
# Two releases differ in hundreds of ways, and nobody reads that many.
MOST_KINDS = 20
_REPLAYS = 2  # in each of which a shrunk trace must differ again


class TwoBuilds:
    """Both engines keep transcripts."""

    def __init__(
        self,
        engine: SupervisedEngine,
        baseline: Baseline,
        result: Result,
        pinned: Settings,
        shrink_seconds: float,
        accepted: Collection[Signature] = (),
        report: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._engine, self._baseline, self._result = engine, baseline, result
        self._pinned, self._shrink_seconds = pinned, shrink_seconds
        self._accepted, self._report = accepted, report
        self._differ, self._suspicions = Differ(), Suspicions()
        self._tolerance = 0.0

    def compare(self, runs: Iterable[tuple[Trace, Transcript]]) -> None:
        """Each trace has run on the tested build. On a GPU the two take turns, so give many."""
        with self._baseline.engine() as other:
            both = [(*each, self._seen(other, each[0], self._suspicions.is_due)) for each in runs]
        for trace, here, there in both:
            self._count(COMPARED, min(len(here.moments), len(there.moments)))
            self._count(BEYOND_BASELINE, there.is_cut_short)
            found = {each.what for each in self._differ.between(here, there, self._tolerance)}
            for difference in self._result.differences:
                difference.count += difference.what in found
            is_new = found - {each.what for each in self._result.differences}
            if is_new and len(self._result.differences) < MOST_KINDS:
                self._confirm(trace)

    def replay(self, trace: Trace) -> None:
        self.compare([(trace, self._seen(self._engine, trace))])

    def transcript_of(self, run: RemoteRun) -> Transcript:
        self._tolerance = run.profile.tolerance * (self._engine.build.backend != "sim")
        found = [each[:2] for each in run.sightings if each not in self._accepted]
        return Transcript(run.moments, sorted(found))

    def divergence(self, trace: Trace, what: str) -> Divergence | None:
        is_due = bool if what == "findings" else lambda _: False
        with self._baseline.engine() as other:
            there = self._seen(other, trace, is_due)
        found = self._differ.between(
            self._seen(self._engine, trace, is_due), there, self._tolerance
        )
        return next((each for each in found if each.what == what), None)

    def _confirm(self, trace: Trace) -> None:
        self._report("confirming a difference")
        # Most that seems to differ is a time or an ID, which a second engine is enough to show.
        if not (self._new_in(trace, False) and (new := self._new_in(trace, True))):
            return
        shrinker = _DifferenceShrinker(
            self, self._engine, Difference(new.what, trace), self._shrink_seconds
        )
        difference = shrinker.take(trace, new)
        self._report("shrinking a difference")
        try:
            shrinker.shrink(self._pinned)
        except KeyboardInterrupt:
            self._result.differences.append(difference)
            raise
        if all(self.divergence(difference.trace, new.what) for _ in range(_REPLAYS)):
            self._result.differences.append(difference)
        else:
            self._count(UNSTEADY, 1)

    def _new_in(self, trace: Trace, in_new_process: bool) -> Divergence | None:
        """What follows from one change shows in several places at once, so the first will do."""
        with self._baseline.engine() as other:
            there = self._steadily(other, trace, in_new_process)
        here = self._steadily(self._engine, trace, in_new_process)
        self._result.varies = sorted(self._differ.noise)
        if not (here and there):
            self._count(UNSTEADY, 1)
            return None
        known = {each.what for each in self._result.differences}
        found = self._differ.between(here, there, self._tolerance)
        return next((each for each in found if each.what not in known), None)

    def _steadily(
        self, engine: SupervisedEngine, trace: Trace, in_new_process: bool
    ) -> Transcript | None:
        """Run it twice, to learn what varies by itself."""
        once = self._seen(engine, trace)
        if in_new_process:
            engine.discard()
        engine.expire()
        return once if self._differ.learn(once, self._seen(engine, trace)) else None

    def _seen(self, engine: SupervisedEngine, trace: Trace, is_due: IsDue = bool) -> Transcript:
        try:
            start_for(engine, trace)
            run = RemoteRun(engine)
            is_cut_short = run.call(partial(in_engine_server.play_if_able, ops=trace.ops))
            run.drain({AGAIN}, is_due)
        except SettingsRefused:
            return Transcript([Moment(0, {"start": ["the settings are refused"]})], [])
        except CRASHES as crash:
            return Transcript([Moment(0, {"start": [f"a crash: {crash.failure.error}"]})], [])
        except Unsupported:
            return Transcript([], [], is_cut_short=True)
        return self.transcript_of(run)._replace(is_cut_short=bool(is_cut_short))

    def _count(self, what: str, times: int) -> None:
        if times:
            self._result.reached[what] = self._result.reached.get(what, 0) + times


class _DifferenceShrinker(Shrinker[Difference]):
    def __init__(
        self, builds: TwoBuilds, engine: SupervisedEngine, difference: Difference, seconds: float
    ) -> None:
        super().__init__(engine, difference, seconds)
        self._builds = builds

    def take(self, trace: Trace, found: Divergence) -> Difference:
        difference, ops = self._subject, trace.ops
        # One that shows in the drain takes all of the trace.
        shown = ops[: found.operations] if found.operations or found.steers else ops
        difference.trace = replace(trace, ops=shrink_passes.merged(shown))
        difference.here, difference.baseline = found.here, found.there
        return difference

    def adopts(self, trace: Trace, drains: bool = False) -> bool:
        self._tried.add(repr(trace))
        if found := self._builds.divergence(trace, self._subject.what):
            self.take(trace, found)
        return bool(found)
