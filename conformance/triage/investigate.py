"""Turn a sighting that no known bug explains into a finding: check the baseline, then shrink it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from conformance.findings.results import Finding
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.record import Sighting
from conformance.run.replay import finding_from
from conformance.trace.model import Settings
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import Ruling
from conformance.triage.needs import still_shows
from conformance.triage.reduce import Losses, reduce, to_deployment
from conformance.triage.shrink import NOT_AGAIN, Condition
from conformance.triage.where import locate


@dataclass(frozen=True)
class Investigator:
    engine: SupervisedEngine
    pinned: Settings
    shrink_seconds: float
    baseline: Baseline | None
    report: Callable[[str], None]
    deployed_sizes: Settings | None

    def investigate(self, finding: Finding, sighting: Sighting, ruling: Ruling) -> Losses:
        """Update `finding` from this sighting. Returns the engine crashes met meanwhile."""
        before, fresh = replace(finding), finding_from(sighting, ruling.trace)
        fresh.count, fresh.first_seen_s = finding.count, finding.first_seen_s
        fresh.evidence, fresh.resembles = ruling.evidence, ruling.outlived
        fresh.is_unjudged = bool(self.baseline)
        vars(finding).update(vars(fresh))
        is_crash = finding.signature.invariant == "no-crash"
        if is_crash and self.shrink_seconds:
            # Start a new process, since a corrupted one might repeat the crash by itself.
            self.engine.discard()
        if self.baseline:
            self._place(self.baseline, finding)
        # A change may break many fixes. Their bugs are on the baseline, so none is shrunk.
        is_old = finding.status == "pre-existing" and ruling.untried
        losses = self._shrink(finding) if self.shrink_seconds and not is_old else []
        if finding.is_unjudged:
            finding.status, finding.is_unjudged = finding.status or "introduced", False
        if finding.confirmation == NOT_AGAIN:
            if is_crash and self.engine.build.backend != "gpu":
                finding.is_ours, finding.status = True, None
            elif before.status == "pre-existing":
                vars(finding).update(vars(before))
        if finding.is_new and self.shrink_seconds:
            self.report("finding the lines at fault")
            locate(self.engine, finding, self.baseline)
        return losses

    def _place(self, baseline: Baseline, finding: Finding) -> None:
        """An introduced finding may end the search, so it must first reproduce."""
        self.report("replaying on the baseline")
        is_there = baseline.shows(finding.trace, finding.signature, finding.resembles)
        if is_there or still_shows(self.engine, finding.trace, finding.signature):
            finding.status = "pre-existing" if is_there else "introduced"
            finding.is_unjudged = False

    def _shrink(self, finding: Finding) -> Losses:
        self.report(f"shrinking a {finding.signature.invariant} finding")
        whole, engine, seconds = replace(finding), self.engine, self.shrink_seconds
        losses = reduce(engine, finding, self.pinned, seconds, self._stays_introduced(finding))
        if self.deployed_sizes and finding.confirmation != NOT_AGAIN:
            self.report("lifting it to the deployment's sizes")
            to_deployment(engine, finding, self.deployed_sizes, seconds)
        if self.baseline and finding.trace != whole.trace:
            self.baseline.place(shrunk := replace(finding))
            became_old = (whole.status, shrunk.status) == ("introduced", "pre-existing")
            vars(finding).update(vars(whole if became_old else shrunk))
        return losses

    def _stays_introduced(self, finding: Finding) -> Condition | None:
        """Keeps it from shrinking into an old bug, unless each try would need a new process."""
        baseline, is_costly = self.baseline, finding.resembles or self.engine.build.backend == "gpu"
        if not baseline or finding.status != "introduced" or is_costly:
            return None
        return lambda trace: not baseline.shows(trace, finding.signature)
