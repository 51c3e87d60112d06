"""In each pool, free, held and reserved add up to capacity, and every holder has a right to hold.

The pools are Mamba slots, worker rows, cache blocks, encoder tokens, adapter slots and offloaded
chunks. What is cached and has no holder is free; the null block is reserved. The worker keeps no
more encoder outputs than that pool has room for. A holder is a live request, an ended or preempted
one whose release is still on its way to the worker, a pending copy, a deferred free, or a store or
a load that is under way. Reference counts equal holders, a connector's own references included. No
block is freed while a transfer uses it. Each running request has its slot, and no two write to the
same one. Its adapter has one too. One that is left out of a step at the edge of an attention chunk
needs no block of that group. After the drain, only the drain's own request may hold anything, and a
pending copy or a deferred free only what that request took, with its last steps still in flight.

Of a large pool, the units that a transition touched are checked after it, and all the others at
intervals and after the drain.

Not checked: two requests writing to one block where there is no shadow memory (V0). There, only the
sequences of one request share blocks.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, filterfalse

from conformance.check.ledger import Ledger
from conformance.check.registry import after_drain, on_snapshot
from conformance.check.requests import Phase
from conformance.check.transition import Drained
from conformance.check.violations import Signature, Violation
from conformance.observation.snapshot import ADAPTER_SLOTS, Pool, Snapshot, Units, adapter_name


@on_snapshot(order=50)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last, before = ledger.last, ledger.last.before
    running = None
    for pool in () if seen.is_stale else seen.pools:
        # Most steps leave a pool as it was, and a probe then shows the same object.
        if is_new := pool not in before.pools:
            yield from _arithmetic(ledger, pool)
        if pool.name == ADAPTER_SLOTS:
            yield from _adapters_in_use(ledger, pool)
        if not pool.of_requests:
            continue
        if is_new and ledger.transfers.in_use and pool.for_running and not pool.on_worker:
            yield from _in_transfer(ledger, pool)
        if is_new or last.changed_rights or (pool.on_worker and seen[1:] != before[1:]):
            running = running or {request.name for request in ledger.running()}
            yield from _holders(ledger, seen, pool, running)
    if last.encoding and last.encoding.held > ledger.profile.encoder_cache:
        yield kept_by_the_worker(last.encoding.held, ledger.profile.encoder_cache)
    for block, names in last.clashes:
        first, second = labels = tuple(map(ledger.label, names))
        yield Violation(
            Signature("slot-count", "shared", "step: two requests write to one block"),
            f'"{first}" and "{second}" both write to block {block} in one step',
            labels,
        )


@after_drain()
def check_drained(ledger: Ledger, end: Drained) -> Iterator[Violation]:
    allowed = {request.name for request in end.fresh.requests}
    fresh_after = min((r.admitted_after for r in end.fresh.requests), default=ledger.decisions)
    for pool, last_read in zip(end.snapshot.pools, ledger.snapshot.pools, strict=True):
        if pool is not last_read:
            yield from _arithmetic(ledger, pool)
        for name in sorted({*chain(*pool.holders)} - allowed) if pool.of_requests else ():
            yield _leak(ledger, pool, name)
        overdue = tuple(
            unit
            for unit in pool.deferred
            if ledger.profile.in_flight == 1
            or ledger.acquired_after[pool.name].get(unit, 0) <= fresh_after
        )
        if overdue:
            yield never_freed(pool, overdue)


def never_freed(pool: Pool, units: Units) -> Violation:
    return _violation("leaked", pool, "a deferred free never ran", f"{units} are still held")


def kept_by_the_worker(held: int, room: int) -> Violation:
    return Violation(
        Signature("slot-count", "leaked", "encoder tokens, kept by the worker"),
        f"the worker keeps {held} tokens of encoder outputs, and has room for {room}",
    )


def _arithmetic(ledger: Ledger, pool: Pool) -> Iterator[Violation]:
    units = range(pool.capacity) if pool.looked_at is None else pool.looked_at
    holdings, reserved = [*pool.deferred, *pool.borrowed, *pool.holdings()], pool.reserved
    if pool.looked_at is not None:
        holdings = list(filter(pool.looked_at.__contains__, holdings))
        reserved = tuple(pool.looked_at.intersection(reserved))
    held = dict.fromkeys(holdings, 1)
    if is_any_shared := len(held) < len(holdings):
        held = dict(Counter(holdings))
    taken = {*held, *reserved}
    free = set(units) - taken if pool.free is None else set(pool.free)

    def labels(units: set[int]) -> tuple[str, ...]:
        names = {name for t in pool.holders for name, has in t.items() if not units.isdisjoint(has)}
        return tuple(sorted(map(ledger.label, names)))

    if both := free & taken:
        message = f"{sorted(both)} are both free and held"
        yield _violation("free-and-held", pool, f"kept in {pool.table}", message, labels(both))
    elif len(free) + len(taken) != len(units):
        message = (
            f"{len(free)} free, {len(held)} held and {len(reserved)} reserved "
            f"do not add up to {len(units)}{'' if pool.looked_at is None else ' that were touched'}"
        )
        yield _violation("unaccounted", pool, f"neither free nor in {pool.table}", message)
    elif pool.ref_counts is not None and pool.ref_counts != held:
        counts = pool.ref_counts
        unit = min(u for u in {*counts, *held} if counts.get(u, 0) != held.get(u, 0))
        holders = held.get(unit, 0)
        message = f"{unit} has a reference count of {counts.get(unit, 0)} and {holders} holders"
        yield _violation("ref-count", pool, f"differs from {pool.table}", message, labels({unit}))
    is_whole = pool.looked_at is None
    if is_whole and pool.free is not None and pool.free_count not in (None, len(pool.free)):
        message = f"vLLM counts {pool.free_count} free, but its free list has {len(pool.free)}"
        yield _violation("free-count", pool, "differs from the free list", message)
    if is_any_shared and not pool.shared:
        shared = {unit for unit, holders in held.items() if holders > 1}
        message = f"{sorted(shared)} are each held more than once"
        yield _violation("shared", pool, f"twice in {pool.table}", message, labels(shared))


def _holders(ledger: Ledger, seen: Snapshot, pool: Pool, running: set[str]) -> Iterator[Violation]:
    needing: set[str] = running
    # The worker releases later, so even a request that has ended in this step still has its slot.
    if pool.on_worker and ledger.last.work:
        needing = running.union([work.name for work in ledger.last.work])
    others: set[str] = set()
    lacking: set[str] = set()
    for group, table in enumerate(pool.holders):
        if table.keys() != running:
            others |= table.keys() - running
        if pool.for_running and not all(map(table.get, needing)):
            without = filterfalse(table.get, needing)
            lacking.update(n for n in without if pool.on_worker or _needs_one(ledger, group, n))
    for name in sorted(others) if others else ():
        if not _may_hold(ledger, seen, pool, name):
            yield _leak(ledger, pool, name)
    for name in sorted(lacking) if lacking else ():
        label = ledger.label(name)
        reused = any(name == delivered for delivered, _ in ledger.last.delivered)
        cause = f"{'reused ID' if reused else 'running'}: not in {pool.table}"
        yield _violation("missing", pool, cause, f'"{label}" is running with none', (label,))


def _needs_one(ledger: Ledger, group: int, name: str) -> bool:
    """A request that waits for room may have given back all that it will never read again."""
    if any(work.name == name for work in ledger.last.work):
        return True
    request = ledger.latest_request[name]
    return not any(c.index == group and c.may_hold_none(request) for c in ledger.local_caches)


def _adapters_in_use(ledger: Ledger, pool: Pool) -> Iterator[Violation]:
    for request in (ledger.latest_request[work.name] for work in ledger.last.work):
        number = request.call.facts.adapter
        if number and not pool.holders[0].get(adapter_name(number)):
            message = f'"{request.label}" has run, and its adapter has none'
            yield _violation(
                "missing", pool, f"running: not in {pool.table}", message, (request.label,)
            )


def _in_transfer(ledger: Ledger, pool: Pool) -> Iterator[Violation]:
    for request, units in ledger.transfers.in_use.items():
        if gone := set(units).difference(*(table.get(request.name, ()) for table in pool.holders)):
            way = "load" if request in ledger.transfers.loading else "send"
            message = (
                f'"{request.label}" no longer holds {sorted(gone)}, which its {way} still uses'
            )
            yield _violation("missing", pool, f"freed during a {way}", message, (request.label,))


def _may_hold(ledger: Ledger, seen: Snapshot, pool: Pool, name: str) -> bool:
    if pool.on_worker and (name in seen.pending_finished or name in seen.pending_preempted):
        return True
    if pool.for_transfers:
        return True
    if (request := ledger.holder(pool, name)) is None:
        return False
    if request.phase is Phase.ENDED:
        return ledger.transfers.holds_blocks_of(request) and not pool.on_worker
    return request.phase is not Phase.PREEMPTED or pool.keeps_preempted


def _leak(ledger: Ledger, pool: Pool, name: str) -> Violation:
    request = ledger.holder(pool, name)
    label = request.label if request else name
    if request is None:
        sort, state = "unknown request", "was never added"
    elif request.phase is Phase.PREEMPTED:
        sort, state = "preemption", "was preempted"
    else:
        sort, state = "abort" if request.ended_by == "abort" else "finish", "has ended"
    message = f'"{label}" {state} and still holds some, with no release pending'
    return _violation("leaked", pool, f"{sort}: kept in {pool.table}", message, (label,))


def _violation(
    kind: str, pool: Pool, cause: str, message: str, requests: tuple[str, ...] = ()
) -> Violation:
    signature = Signature("slot-count", kind, f"{pool.name}, {cause}")
    return Violation(signature, f"{pool.title}: {message}", requests)
