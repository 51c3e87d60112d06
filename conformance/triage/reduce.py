"""Shrink a finding, lift it to sizes that CUDA accepts, and measure its needs and impact."""

from contextlib import suppress
from dataclasses import replace

from conformance.findings.results import Finding
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.budget import Budget
from conformance.run.record import Sighting
from conformance.trace.model import Settings, Trace
from conformance.triage.evidence import edits_of
from conformance.triage.impact import weigh
from conformance.triage.lift import Lifter, NotTried
from conformance.triage.needs import needs_of, still_shows
from conformance.triage.shrink import NOT_AGAIN, Condition, shrink

Losses = list[tuple[Sighting, Trace]]


def reduce(
    engine: SupervisedEngine,
    finding: Finding,
    pinned: Settings,
    seconds: float,
    condition: Condition | None = None,
) -> Losses:
    """Changes `finding` in place. Returns the engine crashes that were met meanwhile."""
    if (sim := engine.rehearsal()) and _replays(sim, finding):
        draft = replace(finding)
        _reduce_on(sim, draft, pinned, seconds, condition)
        if not draft.confirmation and _replays(engine, draft):
            vars(finding).update(vars(draft))
            return []
    return _reduce_on(engine, finding, pinned, seconds, condition)


def to_deployment(
    engine: SupervisedEngine, finding: Finding, sizes: Settings, seconds: float
) -> None:
    """Give the finding's trace each of these sizes with which it still shows."""
    lifted = finding.trace
    with suppress(NotTried), engine.throwaway():
        engine.fix(edits_of(finding.resembles))
        lifter = Lifter(engine, finding.trace, finding.signature, Budget(engine, seconds))
        lifted = lifter.to_sizes(sizes)
    if lifted != finding.trace:
        _adopt(engine, finding, lifted, lifted.engine, seconds / 4)
    if finding.impact:
        has_all = finding.trace.engine == finding.trace.engine | sizes
        finding.impact = finding.impact._replace(deployed_sizes=has_all)


def _replays(engine: SupervisedEngine, finding: Finding) -> bool:
    with engine.throwaway():
        engine.fix(edits_of(finding.resembles))
        return still_shows(engine, finding.trace, finding.signature)


def _reduce_on(
    engine: SupervisedEngine,
    finding: Finding,
    pinned: Settings,
    seconds: float,
    condition: Condition | None,
) -> Losses:
    """Runs with the fixes that did not remove it, so that it cannot shrink into a known bug."""
    unshrunk = replace(finding)
    with engine.throwaway():
        engine.fix(edits_of(finding.resembles))
        losses = shrink(engine, finding, pinned, seconds, condition=condition)
        if finding.confirmation != NOT_AGAIN:
            finding.needs = needs_of(engine, finding.trace, finding.signature, seconds / 4)
            _weigh(engine, finding, pinned, seconds / 4, condition)
    if not finding.resembles:
        return losses
    if finding.confirmation or not still_shows(engine, finding.trace, finding.signature):
        # The trace that is reported must fail on vLLM as it is.
        vars(finding).update(vars(unshrunk))
    return []


def _weigh(
    engine: SupervisedEngine,
    finding: Finding,
    pinned: Settings,
    seconds: float,
    condition: Condition | None,
) -> None:
    lifted = weigh(engine, finding, seconds)
    if not lifted or lifted == finding.trace or lifted.engine != lifted.engine | pinned:
        return
    if not _adopt(engine, finding, lifted, pinned, seconds, condition) and finding.impact:
        finding.impact = finding.impact._replace(cuda_sizes=False)


def _adopt(
    engine: SupervisedEngine,
    finding: Finding,
    lifted: Trace,
    pinned: Settings,
    seconds: float,
    condition: Condition | None = None,
) -> bool:
    # At other sizes it may take a few more steps.
    draft = replace(finding, trace=lifted, needs_drain=True)
    shrink(engine, draft, pinned, seconds, condition=condition)
    if shows_again := draft.confirmation != NOT_AGAIN:
        vars(finding).update(vars(draft))
    return shows_again
