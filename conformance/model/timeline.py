"""The ledger after a transition, as one row of a finding's timeline."""

from collections import Counter

from conformance.findings.timeline import Lane, Row
from conformance.model.ledger import Ledger


def row_of(ledger: Ledger, in_drain: bool) -> Row:
    last, seen = ledger.last, ledger.snapshot
    return Row(
        last.op,
        last.sort,
        in_drain,
        live=tuple(request.label for request in ledger.live()),
        pending=tuple(map(ledger.label, seen.pending_finished)),
        delivered=tuple(r.label if r else name for name, r in last.delivered),
        slot_holders=tuple(sorted(map(ledger.label, seen.slots.holders[0]))),
        pools=tuple((pool.title, pool.held, pool.capacity) for pool in seen.pools),
        lanes=_lanes(ledger),
    )


def _lanes(ledger: Ledger) -> tuple[Lane, ...]:
    pools = ledger.snapshot.pools
    held = {request: [0] * len(pools) for request in ledger.unsettled}
    for index, pool in enumerate(pools):
        for table in pool.holders:
            for name, units in table.items():
                if request := ledger.holder(pool, name):
                    held.setdefault(request, [0] * len(pools))[index] += len(units)
    computed: Counter[str] = Counter()
    for work in ledger.last.work:
        computed[ledger.label(work.name)] += work.length
    return tuple(
        Lane(request.label, request.phase.value, computed[request.label], tuple(counts))
        for request, counts in held.items()
    )
