"""Prove that the probes see each feature at work, so that a run with no finding means something.

The first engine with a feature runs a few fixed operations that must have a visible effect, such as
a prefix cache hit or a store. If its pool was too small, a larger one is tried. If the effect is
still missing, the run is incomplete. If the baseline has the effect, the change has broken the
feature or its probe, and that is a finding.

A proof that meets an error is inconclusive, and a later engine tries again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from conformance.check.violations import Signature, Violation
from conformance.findings.results import Finding, Replay, Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.feature_traces import Effect, effects_of, with_room
from conformance.run.record import Sighting
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, CRASHES, sighting_of, start_for
from conformance.trace.model import Trace
from conformance.trace.ops import Add
from conformance.triage.baseline import Baseline
from conformance.triage.known import Known

# How many engines try a proof that a known bug cuts short each time.
_MOST_TRIES = 8


class _Trial(NamedTuple):
    trace: Trace
    missing: tuple[str, ...] = ()
    errors: tuple[Sighting, ...] = ()


class Proofs:
    def __init__(
        self,
        engine: SupervisedEngine,
        known: Known,
        baseline: Baseline | None,
        note_error: Callable[[Sighting, Trace], None] = lambda *_: None,
    ) -> None:
        self._engine, self._known = engine, known
        self._baseline, self._note_error = baseline, note_error
        self._tries: Counter[str] = Counter()

    def prove(self, result: Result) -> None:
        """Prove the last engine's features, if not yet proven. This may start other engines."""
        engine = self._engine
        if not engine.build.has_core_process:
            return
        model, front, settings = engine.setup
        given, profile = Trace((), settings, model, front), engine.profile
        for effect in effects_of(profile, settings):
            if self._tries[effect.name] >= _MOST_TRIES:
                continue
            self._tries[effect.name] += 1
            if not effect.missing_from(result.reached):
                self._settle(result, effect, _Trial(given))
                continue
            trial = _tried(engine, effect, given)
            for error in trial.errors:
                self._note_error(error, replace(trial.trace, ops=error.ops))
            if trial.missing and not trial.errors:
                trial = _tried(engine, effect, replace(given, engine=with_room(settings, profile)))
            if not trial.errors:
                self._settle(result, effect, trial)

    def prove_for(self, done: Replay) -> None:
        """Only a replay with no finding needs proof that the probes work."""
        if not done.result.findings:
            start_for(self._engine, done.trace)
            self.prove(done.result)

    def _settle(self, result: Result, effect: Effect, trial: _Trial) -> None:
        self._tries[effect.name] = _MOST_TRIES
        if not trial.missing:
            result.proven.append(effect.name)
            return
        why = f"on {trial.trace.model}, {effect.expected}, but there was no {trial.missing[0]!r}"
        if not self._shows_on_baseline(effect, trial.trace):
            result.unproven[effect.name] = why
            return
        signature = Signature("progress", "no-effect", effect.name)
        finding = Finding(Violation(signature, why), trial.trace, status="introduced")
        finding.evidence = "The same operations have that effect on the baseline."
        finding.confirmation = "shows only beside its baseline"
        finding.known_as = self._known.accepted.get(signature)
        finding.first_seen_s = result.seconds
        result.findings.append(finding)

    def _shows_on_baseline(self, effect: Effect, trace: Trace) -> bool:
        there = self._baseline and self._baseline.replay(trace)
        return bool(there and not effect.missing_from(there.result.reached))


def _tried(engine: SupervisedEngine, effect: Effect, trace: Trace) -> _Trial:
    try:
        start_for(engine, trace)
        ops = effect.operations(engine.profile)
        if engine.profile.ranks > 1:
            ops = tuple(replace(op, rank=0) if isinstance(op, Add) else op for op in ops)
        trace = replace(trace, ops=ops)
        run = RemoteRun(engine)
        run.play(trace.ops)
        run.drain(effect.experiments)
    except CRASHES as crash:
        return _Trial(trace, errors=(sighting_of(crash),))
    except CANNOT_RUN as error:
        reason = str(error).partition("\n")[0]
        return _Trial(trace, (f"engine to try it on: {reason}",))
    errors = (s for s in run.sightings.values() if s.violation.severity == "error")
    roots = tuple(each for each in errors if not each.follows)
    return _Trial(trace, effect.missing_from(run.reached), roots)
