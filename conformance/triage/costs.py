"""Warn if a change makes the same requests cost more than they do on the baseline.

No invariant knows every cache hit or saved step that was possible, but the baseline shows them. An
example is costlier if it takes more preemptions, computed tokens or steps, and fewer of none. A
change of policy moves costs both ways, so the costlier must far outnumber the cheaper.

Not checked: memory, and the time that a step takes; any backend but `sim`; engines of several
processes, and pairs; examples that meet an error on either build.
"""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import replace
from functools import partial

from conformance.check.violations import Signature, Violation
from conformance.drive.setup import Build, Setup
from conformance.drive.topology import is_paired, is_spread
from conformance.findings.results import Finding
from conformance.findings.timeline import Row
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server, timeline
from conformance.run.budget import Budget
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, start_for
from conformance.run.request_costs import Bill, Cost, exceeds, totals
from conformance.trace.model import Settings, Trace
from conformance.triage.baseline import Baseline
from conformance.triage.shrink import Shrinker

COMPARED, COSTLIER, CHEAPER = (
    f"examples {how} the baseline"
    for how in ("compared with", "costlier than on", "cheaper than on")
)
LEFT_OUT = "examples that the baseline had no time for"
# For each field of a `Cost`.
_WHAT = (
    ("fair-scheduling", "preemptions"),
    ("cache-reuse", "computed tokens"),
    ("fair-scheduling", "steps"),
)
_MOST_EXAMPLES, _BY_FAR = 2000, 3


def can_compare(build: Build, trace: Trace) -> bool:
    setup = Setup("", trace.front, trace.engine)
    return build.backend == "sim" and not (is_spread(setup, build) or is_paired(trace.engine))


class Costs:
    """A search's latest examples, which the baseline runs once the search is over."""

    def __init__(self, engine: SupervisedEngine, baseline: Baseline) -> None:
        self._engine, self._baseline = engine, baseline
        self._examples: deque[tuple[Trace, Bill]] = deque(maxlen=_MOST_EXAMPLES)

    def note(self, run: RemoteRun) -> None:
        """Call before the drain. It first finishes what is live, such as added cache readers."""
        model, front, settings = self._engine.setup
        trace = Trace((), settings, model, front)
        if can_compare(self._engine.build, trace) and (bill := run.call(in_engine_server.bill)):
            self._examples.append((replace(trace, ops=tuple(run.ops)), bill))

    def compare(self, reached: Counter[str], seconds: float) -> Finding | None:
        """`seconds` bounds the work, since the baseline may hang on a bug that the change fixes."""
        costlier, budget = [], Budget(self._engine, seconds)
        for trace, bill in self._examples:
            if budget.is_spent:
                reached[LEFT_OUT] += 1
            elif there := _on_baseline(self._baseline, trace):
                ours, theirs = totals(bill, there)
                reached.update([COMPARED, *[CHEAPER] * exceeds(theirs, ours)])
                if exceeds(ours, theirs):
                    reached[COSTLIER] += 1
                    costlier.append(trace)
        if len(costlier) <= _BY_FAR * reached[CHEAPER]:
            return None
        costlier.sort(key=lambda trace: len(trace.ops))
        findings = (costlier_than(self._baseline, self._engine, trace) for trace in costlier)
        if finding := next(filter(None, findings), None):
            finding.count = len(costlier)
            finding.evidence = (
                f"Of {reached[COMPARED]:,} examples, {len(costlier):,} cost more than on the "
                f"baseline, and {reached[CHEAPER]:,} less."
            )
        return finding

    def shrink(self, finding: Finding, pinned: Settings, seconds: float) -> None:
        _CostShrinker(self._baseline, self._engine, finding, seconds).shrink(pinned)
        finding.timeline = _timeline(self._engine, finding.trace)


def costlier_than(baseline: Baseline, engine: SupervisedEngine, trace: Trace) -> Finding | None:
    if not (violation := _excess(baseline, engine, trace)):
        return None
    finding = Finding(violation, trace, status="introduced", timeline=_timeline(engine, trace))
    finding.confirmation = "is of costs, which are compared on the sim backend alone"
    return finding


def _excess(baseline: Baseline, engine: SupervisedEngine, trace: Trace) -> Violation | None:
    if not ((here := _bill(engine, trace)) and (there := _on_baseline(baseline, trace))):
        return None
    ours, theirs = totals(here, there)
    if not exceeds(ours, theirs):
        return None
    field = next(at for at in range(len(Cost._fields)) if ours[at] > theirs[at])
    label = next(each for each in here if each in there and here[each][field] > there[each][field])
    invariant, what = _WHAT[field]
    return Violation(
        Signature(invariant, "costlier", f"more {what} than on the baseline"),
        f'{what} of "{label}": {here[label][field]}, and {there[label][field]} on the baseline',
        (label,),
        severity="warning",
    )


def _on_baseline(baseline: Baseline, trace: Trace) -> Bill | None:
    with baseline.engine() as engine:
        return _bill(engine, trace)


def _bill(engine: SupervisedEngine, trace: Trace) -> Bill | None:
    with suppress(*CANNOT_RUN):
        start_for(engine, trace)
        bill: Bill | None = RemoteRun(engine).call(partial(in_engine_server.bill, ops=trace.ops))
        return bill
    return None


def _timeline(engine: SupervisedEngine, trace: Trace) -> tuple[Row, ...]:
    """The trace's timeline, up to the end of its last request."""
    start_for(engine, trace)
    run = RemoteRun(engine, rows=timeline.while_small)
    run.call(partial(in_engine_server.bill, ops=trace.ops))
    return tuple(run.rows)


class _CostShrinker(Shrinker):
    def __init__(
        self, baseline: Baseline, engine: SupervisedEngine, finding: Finding, seconds: float
    ) -> None:
        super().__init__(engine, finding, seconds)
        self._baseline = baseline

    def adopts(self, trace: Trace, drains: bool = False) -> bool:
        self._tried.add(repr(trace))
        violation = _excess(self._baseline, self._engine, trace)
        if not violation or violation.signature != self._finding.signature:
            return False
        self._finding.trace, self._finding.violation = trace, violation
        return True
