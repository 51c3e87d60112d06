"""Replay findings on the baseline, the build that a change started from, to see if it has them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from conformance.check.violations import Signature, Violation
from conformance.errors import BadInput, EngineError, SettingsRefused, Unsupported
from conformance.findings.results import Finding, Replay
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.run.fronts import fronts_differ
from conformance.run.replay import CANNOT_RUN, CRASHES, replay, sightings_until, start_for
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import ENGINE_FRONTS, Trace
from conformance.triage.evidence import edits_of
from conformance.triage.needs import PRESSURE, traits

# A baseline that cannot run a trace is taken not to have its bug.
_LACKS = (BadInput, SettingsRefused, Unsupported)


class Baseline:
    def __init__(self, target: Target, tested: SupervisedEngine) -> None:
        """The baseline's vLLM is loaded on first use, and ends when `tested` does."""
        self._target, self._tested = target, tested
        self._engine: SupervisedEngine | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._engine:
            self._engine.discard()

    @property
    def version(self) -> str:
        with self.engine() as engine:
            return engine.build.version

    @property
    def root(self) -> str:
        with self.engine() as engine:
            return engine.build.root

    @property
    def fronts(self) -> tuple[str, ...]:
        with self.engine() as engine:
            return engine.build.fronts

    @contextmanager
    def engine(self) -> Iterator[SupervisedEngine]:
        """The baseline's engine. On a GPU, only one of the two builds is loaded at a time."""
        is_on_device = self._tested.build.backend == "gpu"
        if is_on_device:
            self._tested.discard()
        try:
            self._engine = self._tested.companion(self._target)
            yield self._engine
        except EngineError as error:
            raise EngineError(f"the baseline: {error}") from None
        if is_on_device:
            self._engine.discard()

    def shows(self, trace: Trace, signature: Signature, outlived: tuple[str, ...] = ()) -> bool:
        """Replays with the `outlived` fixes applied, so that a known bug hides no regression."""
        return bool(self.has(trace, signature, outlived))

    def has(
        self, trace: Trace, signature: Signature, outlived: tuple[str, ...] = ()
    ) -> bool | None:
        """Like `shows`, but None if another error, which the change may have fixed, comes first."""
        with self.engine() as engine, engine.throwaway():
            engine.fix(edits_of(outlived))
            try:
                seen = sightings_until(engine, trace, signature)
            except _LACKS:
                return False
        return signature in seen or (None if any(s.ends_the_run for s in seen) else False)

    def replay(self, trace: Trace) -> Replay | None:
        with self.engine() as engine:
            try:
                return replay(engine, trace)
            except _LACKS:
                return None

    def fronts_differ(self, trace: Trace) -> bool:
        sync, other = (self.replay(replace(trace, front=front)) for front in ENGINE_FRONTS)
        return bool(sync and other and fronts_differ(sync, other))

    def place(self, finding: Finding) -> None:
        """Set the finding's status. A known bug counts as new if the baseline passes its trace."""
        is_there = self.has(finding.trace, finding.signature, finding.resembles)
        if not is_there and (name := finding.known_as) and name in shipped_fixtures():
            if is_there is None:
                return
            finding.known_as, finding.evidence = None, cured_but_introduced(name)
        finding.status = "pre-existing" if is_there else "introduced"

    def accepts(self, trace: Trace) -> bool:
        """Whether the baseline has all of the trace's settings, and starts with them."""
        with self.engine() as engine:
            if not trace.engine.keys() <= engine.build.settings:
                return False
            try:
                start_for(engine, trace)
            except (*_LACKS, *CRASHES):
                return False
            return True

    def finding_of(self, refusal: SettingsRefused, trace: Trace) -> Finding | None:
        """A finding, if the baseline accepts the settings that the tested build has refused."""
        if not self.accepts(trace):
            return None
        trace = Trace((), trace.engine, trace.model, trace.front)
        # Drop each setting that the refusal does not need. A larger pool is no simpler.
        for trait in [each for each in traits(trace) if each != PRESSURE]:
            plainer = traits(trace).get(trait)
            again = plainer and _refusal_of(self._tested, plainer)
            if plainer and again and again.reason == refusal.reason and self.accepts(plainer):
                trace, refusal = plainer, again
        message = f"settings that the baseline accepts are refused: {refusal}"
        finding = Finding(Violation(signature_of(refusal), message), trace, status="introduced")
        finding.confirmation = "has no operations, as the engine did not start"
        return finding


def signature_of(refusal: SettingsRefused) -> Signature:
    return Signature("no-crash", "refused", refusal.reason)


def cured_but_introduced(fixture: str) -> str:
    return f"The fix for {fixture} cures it, but the baseline passes this trace."


def _refusal_of(engine: SupervisedEngine, trace: Trace) -> SettingsRefused | None:
    try:
        start_for(engine, trace)
    except CANNOT_RUN as error:
        return error if isinstance(error, SettingsRefused) else None
    return None
