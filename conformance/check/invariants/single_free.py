"""Each acquisition is released once.

A second release is an error. The scheduler asking its cache manager twice for one ending, to no
effect, is a warning. Not counted: the worker's remove-if-present calls, a preemption followed
by an ending, and the abort of an ended or unknown ID.

Acquisitions are counted for each block, not for each holder. So where a shared block is released
twice by one of its holders, `slot-count` is the first to see it.
"""

from collections import Counter
from collections.abc import Iterator

from conformance.check.ledger import Ledger
from conformance.check.registry import on_events, on_snapshot
from conformance.check.violations import Signature, Violation
from conformance.observation.snapshot import Snapshot


@on_events(order=20)
def check(ledger: Ledger) -> Iterator[Violation]:
    for release, unit in ledger.last.over_released:
        yield Violation(
            Signature("single-free", "double-release", f"{release.pool}, by {release.by}"),
            f"{release.pool}: {release.by} released {unit}, which was already released",
        )
    for call in ledger.last.repeated_frees:
        label = ledger.label(call.name)
        yield Violation(
            Signature("single-free", "repeated-call", f"freed again by {call.by}"),
            f'{call.by} asked for "{label}" to be freed a second time, to no effect',
            (label,),
            severity="warning",
        )


@on_snapshot(order=10)
def check_free_lists(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    """The worker's pools have no release call to watch, but a second one shows in the free list."""
    for pool in seen.pools:
        if (
            pool.on_worker
            and pool not in ledger.last.before.pools
            and pool.free
            and len(set(pool.free)) < len(pool.free)
        ):
            ((unit, times),) = Counter(pool.free).most_common(1)
            yield Violation(
                Signature("single-free", "double-release", f"{pool.name}, twice in the free list"),
                f"{pool.title}: {unit} is in the free list {times} times",
            )
