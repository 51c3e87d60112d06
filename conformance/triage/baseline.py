"""Whether the build that a change started from has a finding too."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

from conformance.engines import EngineError, SettingsRefused, Unsupported
from conformance.findings.results import Finding, Replay
from conformance.findings.violations import Signature
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.run.fronts import fronts_differ
from conformance.run.replay import replay, shows
from conformance.trace.errors import BadInput
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import FRONTS, Trace
from conformance.triage.evidence import edits_of

# What a baseline cannot run, it has no bug in.
_LACKS = (BadInput, SettingsRefused, Unsupported)


class Baseline:
    def __init__(
        self, target: Target, tested: SupervisedEngine, pulse: Callable[[], None] = lambda: None
    ) -> None:
        """It is loaded when it is first needed."""
        self._tested, self._unloaded = tested, SupervisedEngine(target, pulse)
        self._engine: SupervisedEngine | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def version(self) -> str:
        with self.engine() as engine:
            return engine.build.version

    @property
    def root(self) -> str:
        with self.engine() as engine:
            return engine.build.root

    @contextmanager
    def engine(self) -> Iterator[SupervisedEngine]:
        """On a device, the two builds take turns."""
        is_on_device = self._tested.build.backend == "gpu"
        if is_on_device:
            self._tested.discard()
        try:
            self._engine = self._engine or self._stack.enter_context(self._unloaded)
            yield self._engine
        except EngineError as error:
            raise EngineError(f"the baseline: {error}") from None
        if is_on_device:
            self._engine.discard()

    def shows(self, trace: Trace, signature: Signature, outlived: tuple[str, ...] = ()) -> bool:
        """With the fixes that it outlived, or a known bug would stand in for a regression."""
        with self.engine() as engine, engine.throwaway():
            engine.fix(edits_of(outlived))
            try:
                return shows(engine, trace, signature)
            except _LACKS:
                return False

    def replay(self, trace: Trace) -> Replay | None:
        with self.engine() as engine:
            try:
                return replay(engine, trace)
            except _LACKS:
                return None

    def fronts_differ(self, trace: Trace) -> bool:
        sync, other = (self.replay(replace(trace, front=front)) for front in FRONTS)
        return bool(sync and other and fronts_differ(sync, other))

    def place(self, finding: Finding) -> None:
        """Give a finding its status. A known bug that the baseline lacks is known no longer."""
        signature = finding.signature
        is_there = self.shows(finding.trace, signature, finding.resembles)
        # A harmless change may move a known bug from one trace to another.
        fixture = shipped_fixtures().get(finding.known_as or "")
        is_there = is_there or bool(fixture and self.shows(fixture, signature))
        if fixture and not is_there:
            finding.evidence = f"It is the bug of {finding.known_as}, which the baseline lacks."
            finding.known_as = None
        finding.status = "pre-existing" if is_there else "introduced"
