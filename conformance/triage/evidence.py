"""Whether a finding is the known bug that it resembles. A matching signature proves nothing.

It is that bug if it needs all that the bug's fixture needs, and passes with the bug's fix. Where
the fix does not apply to this build, the needs alone decide, and the finding says so.

Two bugs may meet in one trace, so that it takes both fixes. Those are tried together for the bugs
that are akin: of the same invariant and kind, and with needs that the trace has.

The signature of a stall tells who else was there, and so does part of a crash's. So a known bug
may show under one that no fixture lists. That takes all the evidence: its fix and each need.
"""

from typing import NamedTuple

from conformance.engines.edits import Edit
from conformance.findings.results import BY_NEEDS_ALONE
from conformance.findings.violations import Signature
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.replay import CANNOT_RUN, replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.triage import fixes_v0, fixes_v1
from conformance.triage.known import Known
from conformance.triage.needs import lacking, still_shows, traits
from conformance.versions import releases_near

FIXES = fixes_v0.FIXES | fixes_v1.FIXES
_IN_OTHER_COMPANY = (
    "Its signature is not that bug's, but it has what that bug needs, and passes with its fix."
)


class Ruling(NamedTuple):
    known_as: str | None
    trace: Trace  # the one given, less whatever it proved not to need
    evidence: str | None = None
    outlived: tuple[str, ...] = ()  # the fixtures whose fixes were in place when it last showed


def needs_of_fixture(name: str) -> tuple[str, ...]:
    expect = shipped_fixtures()[name].expect
    return expect.needs if expect else ()


def edits_of(fixtures: tuple[str, ...]) -> tuple[Edit, ...]:
    return tuple(dict.fromkeys(edit for name in fixtures for edit in FIXES[name].edits))


def _fault_in(signature: Signature) -> tuple[str, ...]:
    """What is left of it without the circumstances."""
    invariant, kind, cause = signature
    if invariant == "progress":
        return (invariant,)
    return invariant, kind, cause.partition(": ")[2] if invariant == "no-crash" else cause


class Judge:
    """Its engine must be inside `throwaway` while it rules."""

    def __init__(self, engine: SupervisedEngine, known: Known) -> None:
        self._engine, self._known = engine, known
        self._obstacles: dict[str, str | None] = {}

    def fitting(self, signature: Signature, trace: Trace) -> list[str]:
        """The fixtures that it may be, as far as can be told without an engine."""
        names = self._known.candidates.get(signature, ())
        fitting = [name for name in names if not lacking(trace, needs_of_fixture(name))]
        return sorted(fitting, key=lambda name: -len(needs_of_fixture(name)))

    def rule(self, signature: Signature, trace: Trace, tries_needs: bool = True) -> Ruling:
        """Without `tries_needs`, a trace that a fix cures need only contain the fixture's needs."""
        ruling = self._by_signature(signature, trace, tries_needs)
        if ruling.known_as:
            return ruling
        if name := self._in_other_company(signature, trace):
            return Ruling(name, trace, _IN_OTHER_COMPANY)
        # Where either of two needs will do, it seems to have neither until one is taken away.
        if ruling.trace != trace and (again := self.rule(signature, ruling.trace)).known_as:
            return again
        return ruling

    def _in_other_company(self, signature: Signature, trace: Trace) -> str | None:
        own, fault = self._known.candidates.get(signature, ()), _fault_in(signature)
        others = {
            name: each
            for each in self._known.candidates
            for name in (self.fitting(each, trace) if _fault_in(each) == fault else ())
            if name not in own
        }
        for name, each in others.items():
            if self._obstacle(name, each) or not self._is_cured(name, fault, trace):
                continue
            if not self._spare_need(name, signature, trace) and self._shows(trace, signature):
                return name
        return None

    def _is_cured(self, name: str, fault: tuple[str, ...], trace: Trace) -> bool:
        """A fix may only turn one stall into another."""
        self._engine.fix(FIXES[name].edits)
        try:
            found = replay(self._engine, trace).result.findings
        except CANNOT_RUN:
            return False
        return fault not in (_fault_in(finding.signature) for finding in found)

    def _by_signature(self, signature: Signature, trace: Trace, tries_needs: bool) -> Ruling:
        if not (names := self._known.candidates.get(signature, ())):
            return Ruling(None, trace)
        outlived: tuple[str, ...] = ()
        reasons = {n: f"has no {', '.join(lacking(trace, needs_of_fixture(n)))}" for n in names}
        witness = trace
        for name in self.fitting(signature, trace):
            obstacle = self._obstacle(name, signature)
            if not obstacle and (fixes := self._outlived(name, signature, trace)):
                reasons[name], outlived = "still fails with that bug's fix", fixes
                continue
            if (tries_needs or obstacle) and (spare := self._spare_need(name, signature, trace)):
                reasons[name], witness = f"shows without {spare}", traits(trace)[spare]
                continue
            if obstacle:
                return Ruling(name, trace, f"{BY_NEEDS_ALONE}, as {obstacle}.")
            return Ruling(name, trace, "It has what that bug needs, and passes with its fix.")
        evidence = " ".join(
            f"It has the signature of {n}, but {why}." for n, why in reasons.items()
        )
        return Ruling(None, trace if outlived else witness, evidence, outlived)

    def _shows(self, trace: Trace, signature: Signature) -> bool:
        """With a fix, or less a need, a trace may go on to another error and its aftermath."""
        return still_shows(self._engine, trace, signature, as_first=True)

    def _outlived(self, name: str, signature: Signature, trace: Trace) -> tuple[str, ...]:
        """The fixes that it shows under: none, or this one and those of the bugs that are akin."""
        self._engine.fix(FIXES[name].edits)
        if not self._shows(trace, signature):
            return ()
        akin = [
            other
            for each in self._known.candidates
            for other in (self.fitting(each, trace) if each[:2] == signature[:2] else ())
            if other != name and not self._obstacle(other, each)
        ]
        if not akin or self._engine.fix(edits_of((name, *akin))):
            return (name,)
        return (name, *akin) if self._shows(trace, signature) else ()

    def _spare_need(self, name: str, signature: Signature, trace: Trace) -> str | None:
        self._engine.fix(())
        for trait, without in traits(trace).items():
            if trait in needs_of_fixture(name) and self._shows(without, signature):
                return trait
        return None

    def _obstacle(self, name: str, signature: Signature) -> str | None:
        """Why a fixture's fix is no evidence on this build."""
        if name not in self._obstacles:
            self._obstacles[name] = self._try_fix(name, signature)
        return self._obstacles[name]

    def _try_fix(self, name: str, signature: Signature) -> str | None:
        if name not in FIXES:
            return "that bug has no fix"
        if reason := self._engine.fix(FIXES[name].edits):
            return f"its fix does not apply to this build: {reason}"
        # Where it is known to work, a fixture that outlives it has met a regression too.
        if set(releases_near(self._known.version)).isdisjoint(FIXES[name].tested_on):
            fixture = shipped_fixtures()[name]
            if still_shows(self._engine, fixture, signature):
                return "its fix does not cure its own fixture on this build"
        return None
