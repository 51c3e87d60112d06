"""Whether a finding is the known bug that it resembles. A matching signature proves nothing.

It is that bug if it needs all that the bug's fixture needs, and its own trace passes with the bug's
fix. So it is not where the fix does not apply, nor where the fixture passes: that bug is gone.

Two bugs may meet in one trace, so that it takes both fixes. Those are tried together for the bugs
that are akin: of the same invariant and kind, and with needs that the trace has.

The signature of a stall tells who else was there, and so does part of a crash's. A leak has
another if only repeated traffic shows it, and a response's names its route. So a known bug may show
under one that no fixture lists. That takes all the evidence: its fix and each need.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from conformance.bugs import records
from conformance.check.violations import Signature
from conformance.patching.edits import Edit
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.replay import CANNOT_RUN, replay, shows
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.triage.known import Known
from conformance.triage.needs import lacking, still_shows, traits

_IS_GONE = "that fixture passes on this build"
_FITS = "It has what that bug needs, and passes with its fix."
_IN_OTHER_COMPANY = (
    "Its signature is not that bug's, but it has what that bug needs, and passes with its fix."
)


class Ruling(NamedTuple):
    known_as: str | None
    trace: Trace  # the one given, less whatever it proved not to need
    evidence: str | None = None
    outlived: tuple[str, ...] = ()  # the fixtures whose fixes were in place when it last showed
    untried: tuple[str, ...] = ()  # those that it may be, but whose fixes do not apply


def needs_of_fixture(name: str) -> tuple[str, ...]:
    expect = shipped_fixtures()[name].expect
    return expect.needs if expect else ()


def edits_of(fixtures: tuple[str, ...]) -> tuple[Edit, ...]:
    return tuple(dict.fromkeys(edit for name in fixtures for edit in records.fixes()[name].edits))


def _fault_in(signature: Signature) -> tuple[str, ...]:
    """What is left of it without the circumstances."""
    invariant, kind, cause = signature
    # A request that has stalled also holds up the calls and the waves that wait for it.
    if invariant == "progress" or kind in ("stalled", "livelock"):
        return ("a stall",)
    if kind in ("kept", "grows"):
        return "a leak", cause
    if kind == "server-error":
        # The same exception may come before the response, in it, or after its client has left.
        return invariant, kind, cause.rpartition(", ")[2]
    is_placed = invariant == "no-crash" or (invariant == "response-contract" and cause[:1] == "/")
    return invariant, kind, cause.partition(": ")[2] if is_placed else cause


class Judge:
    """Its engine must be inside `throwaway` while it rules."""

    def __init__(self, engine: SupervisedEngine, known: Known) -> None:
        self._engine, self._known = engine, known
        self._obstacles: dict[str, str | None] = {}

    def fitting(self, signature: Signature, trace: Trace) -> list[str]:
        """The fixtures that it may be, as far as can be told without an engine."""
        names = self._known.candidates.get(signature, ())
        has = traits(trace) if names else {}
        fitting = [name for name in names if not lacking(has, needs_of_fixture(name))]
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
            name: None
            for each in self._known.candidates
            for name in (self.fitting(each, trace) if _fault_in(each) == fault else ())
            if name not in own
        }
        plainer = None
        for name in others:
            if self._obstacle(name, trace) or not self._is_cured(name, signature, trace):
                continue
            if spare := self._spare_need(name, signature, trace):
                plainer = traits(trace)[spare]
            elif self._shows(trace, signature):
                return name
        # Here too, either of two needs may do.
        return self._in_other_company(signature, plainer) if plainer else None

    def _is_cured(self, name: str, signature: Signature, trace: Trace) -> bool:
        self._engine.fix(records.fixes()[name].edits)
        try:
            found = replay(self._engine, trace).result.findings
        except CANNOT_RUN:
            return False
        left = [finding.signature for finding in found]
        # Another route's request may have the same fault from another bug.
        if signature.invariant == "response-contract":
            return signature not in left
        # A fix may only turn one stall into another.
        return _fault_in(signature) not in map(_fault_in, left)

    def _by_signature(self, signature: Signature, trace: Trace, tries_needs: bool) -> Ruling:
        if not (names := self._known.candidates.get(signature, ())):
            return Ruling(None, trace)
        outlived: tuple[str, ...] = ()
        untried: tuple[str, ...] = ()
        has = traits(trace)
        reasons = {n: f"has no {', '.join(lacking(has, needs_of_fixture(n)))}" for n in names}
        witness, with_others = trace, None
        for name in self.fitting(signature, trace):
            if obstacle := self._obstacle(name, trace):
                reasons[name] = obstacle
                untried += (name,) * (obstacle != _IS_GONE)
                continue
            self._engine.fix(records.fixes()[name].edits)
            is_enough = not self._shows(trace, signature)
            if not is_enough and (fixes := self._outlived(name, signature, trace)):
                reasons[name], outlived = "still fails with that bug's fix", fixes
            elif tries_needs and (spare := self._spare_need(name, signature, trace)):
                reasons[name], witness = f"shows without {spare}", traits(trace)[spare]
            elif is_enough:
                return Ruling(name, trace, _FITS)
            else:
                # Another's fix may be enough alone.
                with_others = with_others or Ruling(name, trace, _FITS)
        if with_others:
            return with_others
        evidence = " ".join(
            f"It has the signature of {n}, but {why}." for n, why in reasons.items()
        )
        return Ruling(None, trace if outlived else witness, evidence, outlived, untried)

    def _shows(self, trace: Trace, signature: Signature) -> bool:
        """With a fix, or less a need, a trace may go on to another error and its aftermath."""
        return still_shows(self._engine, trace, signature, as_first=True)

    def _outlived(self, name: str, signature: Signature, trace: Trace) -> tuple[str, ...]:
        """This fix, which it shows under, and those that are akin; none if they cure it."""
        akin = [
            other
            for each in self._known.candidates
            for other in (self.fitting(each, trace) if each[:2] == signature[:2] else ())
            if other != name and not self._obstacle(other, trace)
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

    def _obstacle(self, name: str, trace: Trace) -> str | None:
        """Why nothing on this build can be shown to be a fixture's bug."""
        if name not in self._obstacles:
            fixture = shipped_fixtures()[name]
            is_itself = trace == replace(fixture, model=fixture.model or trace.model)
            is_gone = not is_itself and self._passes(fixture)
            self._obstacles[name] = _IS_GONE if is_gone else self._why_no_fix(name)
        return self._obstacles[name]

    def _passes(self, fixture: Trace) -> bool:
        """One that cannot run here, or need not show on this backend, does not."""
        expect = fixture.expect
        assert expect and expect.invariant and expect.kind and expect.cause
        if not expect.lack_on(self._engine.build.backend):
            self._engine.fix(())
            with suppress(*CANNOT_RUN):
                signature = Signature(expect.invariant, expect.kind, expect.cause)
                return not shows(self._engine, fixture, signature)
        return False

    def _why_no_fix(self, name: str) -> str | None:
        if name not in records.fixes():
            return "that bug has no fix to try"
        reason = self._engine.fix(records.fixes()[name].edits)
        return reason and f"that bug's fix does not apply to this build: {reason}"
