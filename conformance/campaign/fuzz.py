"""Run one search, keep its findings on disk, and confirm those of `sim` on `cpu`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from conformance.engines import EngineError
from conformance.engines.supervised import SupervisedEngine
from conformance.findings import Finding, Result
from conformance.machines.search import Plan, Search
from conformance.replay import replay
from conformance.report import traces
from conformance.trace.model import Trace


class Campaign:
    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        folder: Path,
        on_progress: Callable[[Search], None] = lambda _: None,
    ) -> None:
        self._engine, self._folder, self._on_progress = engine, folder, on_progress
        self._search = Search(engine, plan, self._progressed)
        self._saved: dict[int, Trace] = {}
        self.result: Result = self._search.result

    def run(self) -> Result:
        """If this raises, `result` still has all that was found, and each trace is saved."""
        try:
            self._search.run()
        finally:
            self._save(self.result.findings)
        new = [finding for finding in self.result.findings if not finding.known_as]
        if new and self.result.backend == "sim":
            self._confirm(new)
        return self.result

    def _progressed(self, search: Search) -> None:
        self._save([finding for finding in self.result.findings if not finding.known_as])
        self._on_progress(search)

    def _save(self, findings: list[Finding]) -> None:
        for finding in findings:
            if self._saved.get(id(finding)) is finding.trace:
                continue
            longer = finding.path
            try:
                traces.save(finding, self._folder)
            except OSError as error:
                self.result.notes.append(f"a trace could not be saved in {self._folder}: {error}")
            self._saved[id(finding)] = finding.trace
            if longer and longer != finding.path:
                longer.unlink(missing_ok=True)

    def _confirm(self, findings: list[Finding]) -> None:
        unconfirmed = [finding for finding in findings if not finding.confirmation]
        try:
            with SupervisedEngine(replace(self._engine.target, backend="cpu")) as real:
                for finding in unconfirmed:
                    finding.confirmation = _on_real_runner(real, finding)
        except EngineError as error:
            for finding in unconfirmed:
                finding.confirmation = f"could not be tried on the cpu backend: {error}"


def _on_real_runner(engine: SupervisedEngine, finding: Finding) -> str:
    try:
        seen = replay(engine, finding.trace).result.findings
    except EngineError as error:
        return f"could not be tried on the cpu backend: {error}"
    if any(other.signature == finding.signature for other in seen):
        return "is confirmed on the cpu backend"
    return "is not confirmed: it did not show on the cpu backend"
