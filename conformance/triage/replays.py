"""Classify the findings of one replay: known or new, and pre-existing or introduced."""

from dataclasses import replace

from conformance.errors import SettingsRefused, StandInFault
from conformance.findings.results import Finding, Replay, Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.trace.model import Trace
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import Judge, needs_of_fixture
from conformance.triage.impact import impact_of_fixture, weigh
from conformance.triage.known import Known
from conformance.triage.needs import needs_of, still_shows
from conformance.triage.where import locate

_NEEDS_SECONDS, _WEIGHING_SECONDS = 10.0, 5.0


def judge(engine: SupervisedEngine, done: Replay, known: Known, only: list[Finding]) -> None:
    """Mark which findings in `only` are known. One that follows from a known one is known too."""
    roots = [finding for finding in only if not finding.follows]
    with engine.throwaway():
        judge = Judge(engine, known)
        for finding in roots:
            finding.known_as = known.accepted.get(finding.signature)
            if not finding.known_as:
                ruling = judge.rule(finding.signature, done.trace)
                finding.known_as, finding.evidence = ruling.known_as, ruling.evidence
                finding.resembles = ruling.outlived
                if ruling.known_as:
                    finding.needs = needs_of_fixture(ruling.known_as)
                    finding.impact = impact_of_fixture(ruling.known_as)
    for finding in roots:
        if not finding.known_as:
            _require_crash_again(engine, finding)
    _copy_to_followers(done.result)


def _require_crash_again(engine: SupervisedEngine, finding: Finding) -> None:
    if finding.signature.invariant == "no-crash" and engine.build.backend != "gpu":
        engine.discard()
        if not still_shows(engine, finding.trace, finding.signature):
            raise StandInFault(
                f"{finding.violation.message}, but not when it was tried again. With no GPU, such "
                f"a crash is put down to a stand-in or this machine.\n{finding.violation.detail}"
            )


def weigh_new(engine: SupervisedEngine, done: Replay) -> None:
    for finding in done.result.findings:
        if not (finding.known_as or finding.follows):
            finding.needs = needs_of(engine, done.trace, finding.signature, _NEEDS_SECONDS)
            weigh(engine, finding, _WEIGHING_SECONDS)


def locate_all(engine: SupervisedEngine, done: Replay, baseline: Baseline | None) -> None:
    for finding in done.result.findings:
        if not finding.follows:
            locate(engine, finding, baseline)
    _copy_to_followers(done.result)


def compare(baseline: Baseline, done: Replay, name: str) -> None:
    result = done.result
    result.baseline = baseline.version
    for finding in result.findings:
        if not finding.follows:
            baseline.place(finding)
    _copy_to_followers(result)
    if not any(finding.status == "introduced" for finding in result.findings):
        here = {finding.signature for finding in result.findings}
        there = baseline.replay(done.trace)
        if there and any(not (f.follows or f.signature in here) for f in there.result.findings):
            result.fixed.append(name)


def of_refusal(
    baseline: Baseline, engine: SupervisedEngine, trace: Trace, refusal: SettingsRefused
) -> Replay:
    """The result of a replay whose settings were refused. Re-raises unless that is a finding."""
    trace = replace(trace, model=engine.setup.model)
    if not (finding := baseline.finding_of(refusal, trace)):
        raise refusal
    result = Result(engine.build.version, engine.build.backend, engine.setup.model, [finding])
    result.baseline, result.notes = baseline.version, engine.notes
    return Replay(trace, result, (), {})


def _copy_to_followers(result: Result) -> None:
    roots = {finding.signature: finding for finding in result.findings}
    for finding in result.findings:
        if root := roots.get(finding.follows) if finding.follows else None:
            finding.known_as, finding.status = root.known_as, root.status
            finding.where = root.where
