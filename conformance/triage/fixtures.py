"""Replay the shipped fixtures on a build and its baseline, to find bugs fixed or introduced."""

from collections.abc import Iterable

from conformance.check.violations import Signature
from conformance.errors import SettingsRefused
from conformance.findings.results import Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.record import Sighting
from conformance.run.replay import CANNOT_RUN, replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import Judge
from conformance.triage.known import known_for
from conformance.triage.sightings import SightingTriage


def compare_fixtures(
    engine: SupervisedEngine,
    baseline: Baseline,
    names: Iterable[str],
    result: Result,
    triage: SightingTriage,
) -> None:
    """Only the named fixtures that either build's release is known to have are replayed."""
    signatures: dict[str, Signature] = {}
    for version in (engine.build.version, baseline.version):
        for signature, fixtures in known_for(version).candidates.items():
            signatures |= dict.fromkeys(fixtures, signature)
    judge = Judge(engine, known_for(engine.build.version))
    for name in (name for name in names if name in signatures):
        fixture, signature = shipped_fixtures()[name], signatures[name]
        try:
            done = replay(engine, fixture)
        except SettingsRefused as refusal:
            triage.note_refusal(fixture, refusal)
            continue
        except CANNOT_RUN:
            continue
        roots = {f.signature: f for f in done.result.findings if not f.follows}
        unexplained = [f for each, f in roots.items() if each not in signatures.values()]
        is_there = baseline.shows(fixture, signature)
        if signature in roots and not is_there:
            unexplained.append(roots[signature])
        elif is_there and not done.reproduces:
            # The bug is not fixed if a new fault, even a lookalike, cut its trace short.
            with engine.throwaway():
                unexplained = [
                    finding
                    for each, finding in roots.items()
                    if not judge.rule(each, done.trace, tries_needs=False).known_as
                ]
            if not any(finding.fails(strict=False) for finding in unexplained):
                result.fixed.append(name)
        for finding in unexplained:
            sighting = Sighting(finding.violation, needs_drain=True)
            triage.note(sighting, done.trace, is_urgent=True)
