"""Shrink a finding's trace: operations first, then settings, within a budget of work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Generic, TypeVar

from conformance.check.invariants import no_crash
from conformance.findings.results import Difference, Finding
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import timeline
from conformance.run.budget import Budget
from conformance.run.record import Sighting
from conformance.run.remote import RemoteRun
from conformance.run.replay import (
    CANNOT_RUN,
    CRASHES,
    add_timelines,
    finding_from,
    sighting_of,
    start_for,
)
from conformance.trace.model import Settings, Trace
from conformance.triage import shrink_passes
from conformance.triage.halving import halved
from conformance.triage.needs import SIZES, without_setting

NOT_AGAIN = "did not show again when its trace was replayed"
# A further requirement on a shrunk trace, such as that the baseline passes it.
Condition = Callable[[Trace], bool]
_Subject = TypeVar("_Subject", Finding, Difference)


class _OutOfBudget(Exception):
    pass


def shrink(
    engine: SupervisedEngine,
    finding: Finding,
    pinned: Settings,
    seconds: float,
    halves: bool = False,
    condition: Condition | None = None,
) -> list[tuple[Sighting, Trace]]:
    """Shrink `finding` in place, so that an interrupt keeps the progress made.

    With `halves`, a large engine's sizes are halved first, pinned or not. Returns the engine
    crashes that were met meanwhile, unless the finding is itself such a crash.
    """
    if not seconds:
        return []
    shrinker = _FindingShrinker(engine, finding, seconds, condition)
    if not shrinker.adopts(replace(finding.trace, ops=shrink_passes.merged(finding.trace.ops))):
        finding.confirmation = NOT_AGAIN
    else:
        shrinker.shrink(pinned, halves)
        if shrinker.shows_at >= 0 and not finding.timeline:
            add_timelines(engine, finding.trace, [finding], shrinker.shows_at)
    return [] if no_crash.is_loss(finding.signature) else shrinker.losses


class Shrinker(ABC, Generic[_Subject]):
    def __init__(self, engine: SupervisedEngine, subject: _Subject, seconds: float) -> None:
        self._subject: _Subject = subject
        self._engine, self._budget = engine, Budget(engine, seconds)
        self._tried: set[str] = set()

    @abstractmethod
    def adopts(self, trace: Trace, drains: bool = False) -> bool:
        """Whether this trace shows it too, in which case it becomes the subject's."""

    def shrink(self, pinned: Settings, halves: bool = False) -> None:
        with suppress(_OutOfBudget):
            if halves:
                self._halve()
            self._shrink_ops()
            while self._shrink_settings(pinned) and self._shrink_ops():
                pass

    def _shrink_ops(self) -> bool:
        finding, at_start = self._subject, self._subject.trace
        if isinstance(finding, Finding):
            self._improves_to(shrink_passes.only_about(at_start.ops, finding.violation.requests))
        while True:
            before = finding.trace
            for variants in shrink_passes.PASSES:
                # After a success, go on from the same index. The next round revisits the rest.
                place = 0
                while (
                    ops := next(islice(variants(finding.trace.ops), place, None), None)
                ) is not None:
                    place += not self._improves_to(ops)
            if finding.trace == before:
                return before != at_start

    def _improves_to(self, ops: shrink_passes.Ops) -> bool:
        trace = self._subject.trace
        shorter = replace(trace, ops=shrink_passes.merged(ops))
        return self._improves(shorter) and self._subject.trace != trace

    def _halve(self) -> None:
        while any(self._improves(half, drains=True) for half in halved(self._subject.trace)):
            pass

    def _shrink_settings(self, pinned: Settings) -> bool:
        before = self._subject.trace
        for name in before.engine:
            if name not in pinned:
                any(map(self._improves, self._plainer_engines(name)))
        if not self._improves(replace(self._subject.trace, front="sync")):
            self._improves(replace(self._subject.trace, front="async"))
        return self._subject.trace != before

    def _plainer_engines(self, name: str) -> Iterator[Trace]:
        trace = self._subject.trace
        if name not in SIZES:
            yield replace(trace, engine=without_setting(trace.engine, name))
        elif name == "max_num_seqs" and isinstance(batch := trace.engine[name], int):
            for smaller in (size for size in (2, 4) if size < batch):
                yield replace(trace, engine={**trace.engine, name: smaller})

    def _improves(self, trace: Trace, drains: bool = False) -> bool:
        if repr(trace) in self._tried:
            return False
        if self._budget.is_spent:
            raise _OutOfBudget
        return self.adopts(trace, drains)


class _FindingShrinker(Shrinker[Finding]):
    def __init__(
        self,
        engine: SupervisedEngine,
        finding: Finding,
        seconds: float,
        condition: Condition | None,
    ) -> None:
        super().__init__(engine, finding, seconds)
        self._meets_condition = condition or (lambda _: True)
        self.shows_at = -1  # the transition, in the finding's trace
        self.losses: list[tuple[Sighting, Trace]] = []

    def adopts(self, trace: Trace, drains: bool = False) -> bool:
        finding = self._subject
        self._tried.add(repr(trace))
        try:
            start_for(self._engine, trace)
            # Record a crash's timeline now, since another replay would need a new engine.
            is_crash = finding.signature.invariant == "no-crash"
            run = RemoteRun(self._engine, rows=timeline.while_small if is_crash else None)
            run.play(trace.ops, until=finding.signature)
            # If the finding showed without a drain, a shrunk trace must not need one.
            if (drains or finding.needs_drain) and finding.signature not in run.sightings:
                run.drain({finding.signature.invariant})
        except CRASHES as crash:
            seen = sighting_of(crash)
            is_it = seen.violation.signature == finding.signature and self._meets_condition(trace)
            if is_it:
                finding.trace, finding.violation = trace, seen.violation
            elif no_crash.is_loss(seen.violation.signature):
                self.losses.append((seen, trace))
            return is_it
        except CANNOT_RUN:
            return False
        for signature, seen in run.sightings.items():
            if no_crash.is_loss(signature) and not seen.follows:
                self.losses.append((seen, replace(trace, ops=seen.ops)))
        sighting = run.sightings.get(finding.signature)
        if sighting is None or sighting.follows:
            return False
        shown = replace(trace, ops=shrink_passes.merged(sighting.ops))
        if not self._meets_condition(shown):
            return False
        finding.trace = shown
        finding.violation = sighting.violation
        finding.needs_drain = sighting.needs_drain
        finding.timeline = finding_from(sighting, trace, run.rows).timeline
        self.shows_at = sighting.transition
        self._tried.add(repr(finding.trace))
        return True
