"""What a search makes of its sightings: one finding for each signature, and whose it is.

A regression may fire beside the known bug that it resembles, so a signature is never settled as
known. Its sightings wait here. One is judged in any case, and as many more as fit in a share of the
search's work. That work is counted, in an idle core's seconds, so the same ones are judged under
any load.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

from conformance.check.violations import Signature
from conformance.drive.setup import Setup
from conformance.drive.topology import is_spread
from conformance.errors import SettingsRefused
from conformance.findings.results import Finding, Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.budget import Budget
from conformance.run.record import Sighting
from conformance.run.replay import CANNOT_RUN, finding_from
from conformance.trace.model import Settings, Trace
from conformance.triage.baseline import Baseline, cured_but_introduced, signature_of
from conformance.triage.evidence import Judge, Ruling, needs_of_fixture
from conformance.triage.impact import impact_of_fixture
from conformance.triage.investigate import Investigator
from conformance.triage.known import Known
from conformance.triage.needs import still_shows, without_setting
from conformance.triage.shrink import NOT_AGAIN
from conformance.triage.unjudged import Case, Unjudged
from conformance.triage.where import of_fixture

# Judging may take this share of the work that the search's transitions took. A short search gets
# a greater one, up to so many seconds, or it would judge too few.
_SHARE, _EARLY_SHARE, _EARLY_SECONDS = 0.12, 0.22, 20.0
# Each round of judging costs a new process, so budget is saved up for it. A round before the last
# leaves a part of the budget, for the signatures that are still to come.
_LEAST_FOR_A_ROUND, _PART_FOR_A_ROUND = 4.0, 0.6
# For a stored trace, and for one other sighting in so many, each need of the known bug is taken
# away in turn, to confirm that the finding goes away. That costs a replay for each, and catches
# what a fix cures by chance.
_TRY_NEEDS_EVERY = 4
# How often a finding that is pre-existing, or did not replay, may give way to a later sighting.
_MOST_PURSUITS = 8
# On a device, trying a refusal on the baseline costs two processes. So many are, for each reason.
_REFUSALS_ON_DEVICE = 2
_TENSOR_SPLIT = "tensor_parallel_size"
_Unexplained = dict[Signature, tuple[Sighting, Ruling]]


class SightingTriage:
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
        self._baseline, self._report = baseline, report
        self._inquiry = Investigator(
            engine, pinned, shrink_seconds, baseline, report, deployed_sizes
        )
        self._judge_on = cache(partial(Judge, known=known))
        self._judge = self._judge_on(engine)
        self._spent = 0.0  # on rounds of judging
        self._not_searching = engine.effort.seconds, engine.effort.starting
        self._refusals: Counter[Signature] = Counter()
        self._findings: dict[Signature, Finding] = {}
        self._waiting: defaultdict[Signature, Unjudged] = defaultdict(Unjudged)
        self._pursuits: Counter[Signature] = Counter()

    @property
    def searched(self) -> float:
        """All the engines' work so far, but for what was done here."""
        return self._engine.effort.seconds - self._not_searching[0]

    @property
    def _starting(self) -> float:
        """The part of that which went on starting engines."""
        return self._engine.effort.starting - self._not_searching[1]

    @contextmanager
    def _apart_from_search(self) -> Iterator[None]:
        searched, starting, effort = self.searched, self._starting, self._engine.effort
        yield
        self._not_searching = effort.seconds - searched, effort.starting - starting

    def note(self, sighting: Sighting, trace: Trace, is_urgent: bool = False) -> None:
        """This may start other engines."""
        signature = sighting.violation.signature
        fitting = self._judge.fitting(signature, trace)
        if signature not in self._findings:
            finding = self._add(finding_from(sighting, trace))
            finding.known_as = self._known.accepted.get(signature)
            finding.is_unjudged = not finding.known_as
        else:
            finding = self._findings[signature]
            finding.count += sighting.count
        if signature in self._known.accepted:
            _keep_if_shorter(finding, sighting, trace)
        elif not self._is_open(finding):
            return
        elif fitting or _is_only_pre_existing(finding):
            self._waiting[signature].add(sighting, trace, is_urgent)
        else:
            with self._apart_from_search():
                self._judge_at_once(finding, sighting, trace)

    def note_refusal(self, trace: Trace, refusal: SettingsRefused) -> bool:
        """Whether it is a finding. This may start other engines."""
        signature = signature_of(refusal)
        self._refusals[signature] += 1
        if not self._baseline:
            return False
        is_costly = self._result.backend == "gpu"
        if is_costly and self._refusals[signature] > _REFUSALS_ON_DEVICE:
            return signature in self._findings
        with self._apart_from_search():
            if earlier := self._findings.get(signature):
                earlier.count += (is_finding := self._baseline.accepts(trace))
                return is_finding
            if finding := self._baseline.finding_of(refusal, trace):
                self._add(finding).known_as = self._known.accepted.get(signature)
        return bool(finding)

    def note_ours(self, finding: Finding) -> None:
        if earlier := self._findings.get(finding.signature):
            earlier.count += 1
        else:
            self._add(finding).is_ours = True

    def judge_sightings(self, is_last: bool = False) -> None:
        """Judge those that wait, if enough budget has been saved up or the search is over."""
        worked = self.searched - self._starting
        allowed = max(_SHARE * worked, min(_EARLY_SHARE * worked, _EARLY_SECONDS))
        budget = allowed * (1 if is_last else _PART_FOR_A_ROUND) - self._spent
        with self._apart_from_search():
            if any(self._waiting.values()) and (is_last or budget >= _LEAST_FOR_A_ROUND):
                self._judge_waiting(max(_LEAST_FOR_A_ROUND - self._spent, budget), is_last)
            while is_last and any(map(self._cannot_wait, self._waiting)):
                self._judge_waiting(0, is_last)
            if is_last and self._baseline:
                self._report("replaying on the baseline")
                self._result.baseline = self._baseline.version
                for finding in self._result.theirs:
                    if finding.signature in self._known.accepted and not finding.status:
                        self._baseline.place(finding)

    def _judge_waiting(self, seconds: float, is_last: bool) -> None:
        self._report("telling known bugs from new ones")
        engine, sim = self._engine, self._engine.rehearsal()
        began, serving = time.monotonic(), engine.setup
        unexplained: _Unexplained = {}
        with engine.throwaway(), sim.throwaway() if sim else nullcontext():
            # Those that cannot wait are not charged, or many known bugs would use up the budget.
            self._judge_within(0, unexplained)
            effort = engine.effort.seconds
            self._judge_within(seconds, unexplained)
        if not is_last:
            # The search would have kept its process, so the new one is our cost.
            with suppress(*CANNOT_RUN):
                engine.start(serving)
        self._spent += engine.effort.seconds - effort
        self._result.triage_seconds += time.monotonic() - began
        for signature, (sighting, ruling) in unexplained.items():
            self._pursue(self._findings[signature], sighting, ruling)

    def _judge_at_once(self, finding: Finding, sighting: Sighting, trace: Trace) -> None:
        began = time.monotonic()
        with self._engine.throwaway():
            ruling = self._judge.rule(finding.signature, trace)
            unexplained = self._unexplained(finding, sighting, trace, ruling, self._engine)
        self._result.triage_seconds += time.monotonic() - began
        if unexplained:
            self._pursue(finding, sighting, unexplained)

    def _add(self, finding: Finding) -> Finding:
        finding.first_seen_s = self._result.seconds
        self._result.findings.append(finding)
        self._findings[finding.signature] = finding
        return finding

    def _is_open(self, finding: Finding) -> bool:
        """Whether a later sighting could still change what is reported."""
        is_settled = finding.is_new and finding.confirmation != NOT_AGAIN
        return not is_settled and self._pursuits[finding.signature] < _MOST_PURSUITS

    def _cannot_wait(self, signature: Signature) -> bool:
        """Whatever the budget, each signature is judged until one of its traces has replayed."""
        cases = self._waiting[signature]
        return bool(cases.urgent or (cases and self._findings[signature].is_unjudged))

    def _place_in_line(self, signature: Signature) -> float:
        """A regression fires more often than the rare bug that it resembles."""
        judged, seen = self._waiting[signature].taken, self._findings[signature].count
        return -1.0 if self._cannot_wait(signature) else float(judged / seen**0.5)

    def _judge_within(self, seconds: float, unexplained: _Unexplained) -> None:
        """Add to `unexplained` what no known bug accounts for."""
        budget = Budget(self._engine, seconds)
        while due := [
            signature
            for signature, cases in self._waiting.items()
            if (self._cannot_wait(signature) if budget.is_spent else cases)
            and signature not in unexplained
        ]:
            signature = min(due, key=self._place_in_line)
            cases, finding = self._waiting[signature], self._findings[signature]
            tries_needs = bool(cases.urgent) or cases.taken % _TRY_NEEDS_EVERY == 1
            case = cases.take()
            if not self._is_open(finding):
                del self._waiting[signature]
            elif ruling := self._judge_case(finding, case, tries_needs):
                unexplained[signature] = case.sighting, ruling

    def _judge_case(self, finding: Finding, case: Case, tries_needs: bool) -> Ruling | None:
        signature = finding.signature
        engine, trace = self._cheapest(signature, case.trace)
        ruling = self._judge_on(engine).rule(signature, trace, tries_needs)
        own = trace if engine is self._engine else case.trace
        return self._unexplained(finding, case.sighting, own, ruling, engine)

    def _unexplained(
        self,
        finding: Finding,
        sighting: Sighting,
        trace: Trace,
        ruling: Ruling,
        engine: SupervisedEngine,
    ) -> Ruling | None:
        """What there is to pursue. A sighting of a known bug is credited to its finding."""
        signature, base = finding.signature, self._baseline
        if not ruling.known_as:
            base = base if _is_only_pre_existing(finding) else None
            return None if base and base.shows(ruling.trace, signature, ruling.outlived) else ruling
        is_there = base and base.has(trace, signature)
        is_introduced = is_there is False
        if is_introduced or finding.is_unjudged or len(trace.ops) < len(finding.trace.ops):
            # A trace that shows nothing would pass with any fix.
            engine.fix(())
            if not still_shows(engine, ruling.trace, signature):
                finding.confirmation = NOT_AGAIN if finding.is_unjudged else finding.confirmation
                return None
        if is_introduced:
            return Ruling(None, trace, cured_but_introduced(ruling.known_as))
        if finding.known_as or finding.is_unjudged:
            _explain(finding, sighting, trace, ruling)
            finding.status = "pre-existing" if is_there else finding.status
            finding.where = of_fixture(engine.build.root, finding.known_as)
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
        self._pursuits[finding.signature] += 1
        for loss in self._inquiry.investigate(finding, sighting, ruling):
            self.note(*loss)
        self._report("searching")


def _is_only_pre_existing(finding: Finding) -> bool:
    return finding.status == "pre-existing" and not finding.known_as


def _explain(finding: Finding, sighting: Sighting, trace: Trace, ruling: Ruling) -> None:
    assert ruling.known_as
    if finding.is_unjudged or len(trace.ops) < len(finding.trace.ops):
        finding.trace, finding.violation = trace, sighting.violation
        finding.known_as, finding.evidence = ruling.known_as, ruling.evidence
        finding.needs = needs_of_fixture(ruling.known_as)
        finding.impact = impact_of_fixture(ruling.known_as)
        finding.is_unjudged, finding.confirmation = False, None
    finding.checked += 1


def _keep_if_shorter(finding: Finding, sighting: Sighting, trace: Trace) -> None:
    if len(trace.ops) < len(finding.trace.ops):
        finding.trace, finding.violation = trace, sighting.violation
