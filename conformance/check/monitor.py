"""The monitor: it learns from an engine's events, and checks every invariant after each transition.

It needs the engine's profile and one snapshot from while that was empty. It calls nothing of
vLLM's, and does not know who drives the engine.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from conformance.check import (
    accounting_events,
    client_events,
    connector_events,
    registry,
    scheduler_events,
)
from conformance.check import invariants as invariants  # each registers its checks
from conformance.check.ledger import Ledger
from conformance.check.requests import Call, Phase
from conformance.check.transition import Drained, Over
from conformance.check.violations import Violation
from conformance.observation.events import Observation, is_silent
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Snapshot

# Each of the engine's tables that has any of these IDs, and which.
FindTables = Callable[[Collection[str]], Mapping[str, tuple[str, ...]]]
_HANDLERS = client_events.HANDLERS | scheduler_events.HANDLERS | connector_events.HANDLERS
_HANDLERS |= accounting_events.HANDLERS
# So many settled calls are remembered, so that a late output or a second free names its request.
# As many are forgotten at once, since that takes a walk of the engine's objects.
REMEMBERED = 256


class Monitor:
    def __init__(
        self, profile: Profile, empty: Snapshot, mark: str = "", without: Collection[str] = ()
    ) -> None:
        """`without` names the invariants to leave out."""
        self.ledger, self._without = Ledger(profile, empty, mark), without
        self._on_events = registry.on_events.on(profile, without)
        self._on_snapshot = registry.on_snapshot.on(profile, without)
        self._still_holding: list[Call] = []

    def observe(self, seen: Observation) -> list[Violation]:
        self.record(seen)
        return self.check(seen.snapshot)

    def record(self, seen: Observation) -> None:
        """Its first event is the client's call."""
        ledger = self.ledger
        if ledger.last.in_question:
            ledger.settle()
        for event in seen.events:
            _HANDLERS[type(event)](ledger, event)
        last = ledger.last
        last.changed_rights |= last.before.is_stale
        last.is_silent = bool(last.failure) and is_silent(seen.events)
        if not last.failure:
            client_events.complete_call(ledger)
        if seen.snapshot:
            ledger.snapshot = seen.snapshot
        if ended := ledger.in_phase[Phase.ENDED]:
            was, now = last.before.pending_finished, ledger.snapshot.pending_finished
            is_calm = not last.executed and frozenset(now).issuperset(was)
            last.in_question = last.ended if is_calm else list(ended)

    def check(self, snapshot: Snapshot | None) -> list[Violation]:
        """The transition that was recorded last. One that failed half-way has no snapshot."""
        ledger = self.ledger
        violations: list[Violation] = []
        for on_events in self._on_events:
            violations += on_events(ledger)
        if snapshot:
            for on_snapshot in self._on_snapshot:
                violations += on_snapshot(ledger, snapshot)
        return violations

    def check_drained(
        self, whole: Snapshot, tables: Mapping[str, tuple[str, ...]]
    ) -> list[Violation]:
        """Once everything has ended, and then one fresh request has passed through."""
        ledger = self.ledger
        *earlier, fresh = ledger.calls
        checks = registry.after_drain.on(ledger.profile, self._without)
        found = [each for check in checks for each in check(ledger, Drained(whole, fresh))]
        return found + self._check_over(Over(earlier, tables))

    def forget_settled(self, find_tables: FindTables) -> list[Violation]:
        """Call this after each transition, and memory stays flat however long the engine runs.

        A call is checked for the last time as it is forgotten. One that holds anything is kept.
        """
        ledger = self.ledger
        if len(ledger.settled) < 2 * REMEMBERED:
            return []
        due = [*self._still_holding, *(ledger.settled.popleft() for _ in range(REMEMBERED))]
        holders = {name for pool in ledger.snapshot.pools for t in pool.holders for name in t}
        self._still_holding = [c for c in due if any(r.name in holders for r in c.requests)]
        calls = [call for call in due if call not in self._still_holding]
        found = self._check_over(Over(calls, find_tables(set(self._ids_of(calls)))))
        ledger.forget(calls)
        return found

    def _ids_of(self, calls: Sequence[Call]) -> Iterable[str]:
        """The client's and the engine's, but for those that a later call uses again."""
        for call in calls:
            if self.ledger.latest_call.get(call.facts.id) is call:
                yield call.facts.id
            yield from (
                r.name for r in call.requests if self.ledger.latest_request.get(r.name) is r
            )

    def _check_over(self, over: Over) -> list[Violation]:
        checks = registry.when_over.on(self.ledger.profile, self._without)
        return [each for check in checks for each in check(self.ledger, over)]
