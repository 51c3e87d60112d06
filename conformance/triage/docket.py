"""What a search makes of its sightings: one finding for each signature, and whose it is.

A regression may fire beside the known bug that it resembles, so a signature is never settled as
known. Its sightings wait here, and as many are judged as fit in a share of the search time.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

from conformance.engines.topology import is_spread
from conformance.findings.results import Finding, Result
from conformance.findings.violations import Signature
from conformance.observation.profile import Setup
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.record import Sighting
from conformance.run.replay import CANNOT_RUN, finding_from
from conformance.trace.model import Settings, Trace
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import Judge, Ruling, needs_of_fixture
from conformance.triage.impact import impact_of_fixture
from conformance.triage.known import Known
from conformance.triage.needs import still_shows, without_setting
from conformance.triage.reduce import reduce, to_deployment
from conformance.triage.shrink import NOT_AGAIN
from conformance.triage.waiting import Case, Waiting

# A share of the search time. A short search gets a greater one, or it would judge too few.
_SHARE, _EARLY_SHARE, _EARLY_SECONDS = 0.08, 0.6, 30.0
# Each sitting costs a new process, so time and sightings are saved up for it.
_SITTING_SECONDS, _SECONDS_BETWEEN = 4.0, 8.0
# Taking needs away costs a replay each, and catches only what a fix cures by chance.
_TRY_NEEDS_EVERY = 4
# How often a finding that is pre-existing, or did not replay, may give way to a later sighting.
_MOST_PURSUITS = 8
_TENSOR_SPLIT = "tensor_parallel_size"


class Docket:
    def __init__(
        self,
        engine: SupervisedEngine,
        result: Result,
        known: Known,
        pinned: Settings,
        shrink_seconds: float,
        baseline: Baseline | None,
        report: Callable[[str], None],
        deployed_sizes: Settings | None = None,
    ) -> None:
        self._engine, self._result, self._known = engine, result, known
        self._pinned, self._shrink_seconds = pinned, shrink_seconds
        self._baseline, self._report = baseline, report
        self._deployed_sizes = deployed_sizes
        self._judge_on = cache(partial(Judge, known=known))
        self._judge = self._judge_on(engine)
        self._last_sitting = 0.0
        self._findings: dict[Signature, Finding] = {}
        self._waiting: defaultdict[Signature, Waiting] = defaultdict(Waiting)
        self._pursuits: Counter[Signature] = Counter()

    def note(self, sighting: Sighting, trace: Trace, is_urgent: bool = False) -> None:
        """This may start other engines."""
        signature = sighting.violation.signature
        fitting = self._judge.fitting(signature, trace)
        if is_first := signature not in self._findings:
            finding = self._add(finding_from(sighting, trace))
            finding.known_as = self._known.accepted.get(signature) or next(iter(fitting), None)
        else:
            finding = self._findings[signature]
            finding.count += sighting.count
        if signature in self._known.accepted:
            _keep_if_shorter(finding, sighting, trace)
        elif not self._is_open(finding) and not is_first:
            return
        elif not fitting and (is_first or finding.status != "pre-existing"):
            self._judge_at_once(finding, sighting, trace, is_first)
        else:
            self._waiting[signature].add(sighting, trace, is_urgent or is_first)

    def note_ours(self, finding: Finding) -> None:
        if earlier := self._findings.get(finding.signature):
            earlier.count += 1
        else:
            self._add(finding).is_ours = True

    def sit(self, is_last: bool = False) -> None:
        """Judge what waits, if enough time has been saved up or the search is over."""
        searched = self._result.seconds
        allowed = max(_SHARE * searched, min(_EARLY_SHARE * searched, _EARLY_SECONDS))
        saved = allowed - self._result.triage_seconds
        is_due = saved >= _SITTING_SECONDS and searched >= self._last_sitting + _SECONDS_BETWEEN
        if any(self._waiting.values()) and (is_last or is_due):
            self._last_sitting = searched
            self._report("telling known bugs from new ones")
            sim = self._engine.rehearsal()
            began, serving = time.monotonic(), self._engine.setup
            with self._engine.throwaway(), sim.throwaway() if sim else nullcontext():
                unexplained = self._judge_until(began + max(_SITTING_SECONDS, saved))
            if not is_last:
                # The search would have kept its process, so the new one is our cost.
                with suppress(*CANNOT_RUN):
                    self._engine.start(serving)
            self._result.triage_seconds += time.monotonic() - began
            for sighting, ruling in unexplained:
                self._pursue(self._findings[sighting.violation.signature], sighting, ruling)
        if is_last and self._baseline:
            self._report("replaying on the baseline")
            self._result.baseline = self._baseline.version
            for finding in self._result.theirs:
                if not finding.status:
                    self._baseline.place(finding)
                    if finding.is_new:
                        self._shrink(finding)

    def _judge_at_once(
        self, finding: Finding, sighting: Sighting, trace: Trace, is_first: bool
    ) -> None:
        with self._engine.throwaway():
            ruling = self._judge.rule(finding.signature, trace)
        if not ruling.known_as:
            self._pursue(finding, sighting, ruling)
        elif is_first or finding.known_as:
            _explain(finding, sighting, trace, ruling)

    def _add(self, finding: Finding) -> Finding:
        finding.first_seen_s = self._result.seconds
        self._result.findings.append(finding)
        self._findings[finding.signature] = finding
        return finding

    def _is_open(self, finding: Finding) -> bool:
        """Whether a later sighting could still change what is reported."""
        is_settled = finding.is_new and finding.confirmation != NOT_AGAIN
        return not is_settled and self._pursuits[finding.signature] < _MOST_PURSUITS

    def _judge_until(self, deadline: float) -> list[tuple[Sighting, Ruling]]:
        unexplained: list[tuple[Sighting, Ruling]] = []
        while True:
            is_late = time.monotonic() > deadline
            due = [s for s, cases in self._waiting.items() if (cases.urgent if is_late else cases)]
            if not due:
                return unexplained
            signature = min(due, key=lambda each: self._waiting[each].taken)
            case, finding = self._waiting[signature].take(), self._findings[signature]
            if self._is_open(finding) and (ruling := self._unexplained(finding, case)):
                unexplained.append((case.sighting, ruling))
                del self._waiting[signature]

    def _unexplained(self, finding: Finding, case: Case) -> Ruling | None:
        signature = finding.signature
        tries_needs = self._waiting[signature].taken % _TRY_NEEDS_EVERY == 1
        engine, trace = self._cheapest(signature, case.trace)
        ruling = self._judge_on(engine).rule(signature, trace, tries_needs)
        if not ruling.known_as:
            base = self._baseline if finding.status == "pre-existing" else None
            return None if base and base.shows(ruling.trace, signature, ruling.outlived) else ruling
        if finding.known_as:
            _explain(finding, case.sighting, case.trace, ruling)
        return None

    def _cheapest(self, signature: Signature, trace: Trace) -> tuple[SupervisedEngine, Trace]:
        """Off the device and in one process, where it shows there too."""
        engines = [each for each in (self._engine.rehearsal(), self._engine) if each]
        plain = replace(trace, front="sync", engine=without_setting(trace.engine, _TENSOR_SPLIT))
        was, is_still = (
            is_spread(Setup("", each.front, each.engine), self._engine.build)
            for each in (trace, plain)
        )
        *cheaper, given = product(engines, [plain, trace] if was and not is_still else [trace])
        for engine, variant in cheaper:
            engine.fix(())
            if still_shows(engine, variant, signature):
                return engine, variant
        return given

    def _pursue(self, finding: Finding, sighting: Sighting, ruling: Ruling) -> None:
        """Make this sighting the finding's, and find out all that a report says of it."""
        self._pursuits[finding.signature] += 1
        before = replace(finding)
        fresh = finding_from(sighting, ruling.trace)
        fresh.count, fresh.first_seen_s = finding.count, finding.first_seen_s
        fresh.evidence, fresh.resembles = ruling.evidence, ruling.outlived
        vars(finding).update(vars(fresh))
        is_crash = finding.signature.invariant == "no-crash"
        may_be_ours = is_crash and self._result.backend != "gpu"
        if is_crash and self._shrink_seconds:
            # A spoilt process might crash in the same way again.
            self._engine.discard()
        self._shrink(finding)
        if finding.confirmation == NOT_AGAIN:
            finding.is_ours = may_be_ours
            if before.status == "pre-existing" and not may_be_ours:
                vars(finding).update(vars(before))
                return
        if self._baseline and not finding.is_ours:
            self._report("replaying on the baseline")
            self._baseline.place(finding)
        self._report("searching")

    def _shrink(self, finding: Finding) -> None:
        if self._shrink_seconds:
            self._report(f"shrinking a {finding.signature.invariant} finding")
            for loss in reduce(self._engine, finding, self._pinned, self._shrink_seconds):
                self.note(*loss)
            if self._deployed_sizes and finding.confirmation != NOT_AGAIN:
                self._report("lifting it to the deployment's sizes")
                to_deployment(self._engine, finding, self._deployed_sizes, self._shrink_seconds)


def _explain(finding: Finding, sighting: Sighting, trace: Trace, ruling: Ruling) -> None:
    assert ruling.known_as
    if not finding.checked or _keep_if_shorter(finding, sighting, trace):
        finding.known_as, finding.evidence = ruling.known_as, ruling.evidence
        finding.needs = needs_of_fixture(ruling.known_as)
        finding.impact = impact_of_fixture(ruling.known_as)
    finding.checked += 1


def _keep_if_shorter(finding: Finding, sighting: Sighting, trace: Trace) -> bool:
    if is_shorter := len(trace.ops) < len(finding.trace.ops):
        finding.trace, finding.violation = trace, sighting.violation
    return is_shorter
