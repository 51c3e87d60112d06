"""Feed the monitor for as long as an engine runs, in bounded memory and at a bounded cost."""

import os
import traceback
from collections.abc import Collection, Iterable
from dataclasses import replace

from conformance.check.monitor import FindTables, Monitor
from conformance.check.violations import Violation
from conformance.observation.calls import EngineCall
from conformance.observation.events import Called, Event, Failed, Observation
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.probes import failures
from conformance.probes.v1.read_interval import Pace
from conformance.watch import CHECKS_VARIABLE, FULL
from conformance.watch.reporter import reporter

# Sizes are in blocks. A request costs as much to check as the first, no reading costs less than
# the second, and each transition pays for reading the third.
_BLOCKS_FOR_A_REQUEST, _LEAST, _FOR_A_TRANSITION = 16, 2048, 128
# So that a test is checked in full: for so many transitions, with a pool of up to this size.
FIRST_TRANSITIONS, _SIZE_OF_A_TEST = 256, 16384
_MOST_REMEMBERED = 1 << 14


def are_full() -> bool:
    return os.environ.get(CHECKS_VARIABLE) == FULL


def failure_from(error: Exception) -> Failed:
    """Its text may quote a request, and is left out."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    return failures.failed(error)._replace(message="", stack=stack)


class Checks:
    def __init__(
        self,
        profile: Profile,
        empty: Snapshot,
        without: Collection[str],
        find_tables: FindTables,
        part: str,
    ) -> None:
        self.monitor = Monitor(profile, empty, without=without)
        self._find_tables, self._part = find_tables, part
        self.engine = self.step = 0  # where its recorder is, if it has one
        self._pace, self._are_full, self._turns = Pace(0, _FOR_A_TRANSITION), are_full(), 0
        self._reported: set[object] = set()
        self._blamed: set[str] = set()

    @property
    def is_sampling(self) -> bool:
        return not self._are_full and self._turns > FIRST_TRANSITIONS

    def is_reading_due(self, blocks: int = 0) -> bool:
        """Ask once in each transition. What has leaked is still there at the next reading."""
        self._turns += 1
        if self._are_full or (not self.is_sampling and blocks <= _SIZE_OF_A_TEST):
            return True
        size = blocks + _BLOCKS_FOR_A_REQUEST * len(self.monitor.ledger.unsettled)
        return self._pace.is_due(max(size, _LEAST))

    def observe(
        self, op: EngineCall, events: Iterable[Event], seen: Snapshot | None, tokens: Tokens = ()
    ) -> None:
        found = self.monitor.observe(Observation((Called(op, tokens), *events), seen))
        if seen and not seen.is_stale:
            found += self.monitor.forget_settled(self._find_tables)
        if found:
            self.report(found)

    def report(self, found: Iterable[Violation]) -> None:
        new = filter(self._is_new, map(_without_text, found))
        reporter().report(new, self._part, self.engine, self.step)

    def _is_new(self, violation: Violation) -> bool:
        """A leak shows at every reading, and what a request meets after an error is aftermath."""
        key, requests = (violation.signature, violation.requests), violation.requests
        if key in self._reported or len(self._reported) > _MOST_REMEMBERED:
            return key not in self._reported and violation.signature not in self._reported
        self._reported |= {key, violation.signature}
        is_aftermath = bool(requests) and self._blamed.issuperset(requests)
        if violation.spoils_the_run:
            self._blamed.update(requests)
        return not is_aftermath


def _without_text(violation: Violation) -> Violation:
    """A connector's exception is noted by a probe that also serves searches."""
    if violation.signature[:2] != ("connector-contract", "raised"):
        return violation
    return replace(violation, message=violation.message.partition(": ")[0], detail="")
