"""The ledger after a transition, as one row of a finding's timeline.

A row has a lane for each request, so a run builds only those rows that may be shown. It is given
one of the last three functions here, and builds no more once that has returned None.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from conformance.check.ledger import Ledger
from conformance.check.requests import Phase, Request
from conformance.findings.timeline import Lane, Row
from conformance.trace.ops import Abort, AbortPrefill, Add, HandOver, Op, StepPrefill

Rows = Callable[[Ledger, Op, int, bool], Row | None]  # of the transition's index, and `in_drain`

_FIRST_ROWS, _FIRST_LANES = 300, 32
_LAST_ROWS = _MOST_LANES = 600


def row_of(ledger: Ledger, op: Op, in_drain: bool, only: Collection[str] | None = None) -> Row:
    """With `only`, the live requests with other labels are counted and not listed."""
    last, seen = ledger.last, ledger.snapshot
    listed: Iterable[Request] = ledger.unsettled
    if only is not None:
        calls = (ledger.latest_call.get(_client_id(label, ledger)) for label in only)
        theirs = (request for call in calls if call for request in call.requests)
        listed = dict.fromkeys(request for request in theirs if request in ledger.unsettled)
    live = tuple([request.label for request in listed if request.phase is not Phase.ENDED])
    return Row(
        op,
        last.sort,
        in_drain,
        live=live,
        pending=tuple(sorted(map(ledger.label, seen.pending_finished))),
        delivered=tuple(r.label if r else name for name, r in last.delivered),
        slot_holders=tuple(sorted(map(ledger.label, seen.slots.holders[0]))),
        pools=tuple((pool.title, pool.held, pool.capacity) for pool in seen.pools),
        lanes=_lanes(ledger, listed, only),
        unlisted=len(ledger.unsettled) - len(ledger.in_phase[Phase.ENDED]) - len(live),
    )


def side_by_side(prefill: Row, decode: Row, prefill_has_acted: bool) -> Row:
    """The rows of a pair's two engines as one."""
    acted = prefill if prefill_has_acted else decode
    op = acted.op
    if prefill_has_acted and not isinstance(op, Add):
        op = AbortPrefill(op.id) if isinstance(op, Abort) else StepPrefill()
    elif isinstance(op, Add) and op.prefill and not prefill_has_acted:
        op = HandOver(op.id)
    rows = {"": decode, "prefill ": prefill}
    return _joined(rows, [acted])._replace(op=op)


def of_ranks(rows: Sequence[Row], acted: Collection[int]) -> Row:
    """The rows of data-parallel ranks as one."""
    by_name = {f"rank {rank} ": row for rank, row in enumerate(rows)}
    return _joined(by_name, [rows[rank] for rank in sorted(acted)])


def _joined(rows: Mapping[str, Row], acted: Sequence[Row]) -> Row:
    """`rows` are by what goes before the names of their pools."""
    pools = [(start + name, n, of) for start, row in rows.items() for name, n, of in row.pools]
    own = {lane.label for row in acted for lane in row.lanes}
    lanes: list[Lane] = []
    before = 0
    for row in rows.values():
        for lane in row.lanes:
            held = (*(0,) * before, *lane.held, *(0,) * (len(pools) - before - len(row.pools)))
            lanes.append(lane._replace(held=held, computed=lane.computed * (lane.label in own)))
        before += len(row.pools)
    return acted[0]._replace(
        sort=max((row.sort for row in acted), key="step".__eq__),
        live=tuple(label for row in rows.values() for label in row.live),
        pending=tuple(label for row in rows.values() for label in row.pending),
        delivered=tuple(label for row in acted for label in row.delivered),
        slot_holders=tuple(label for row in rows.values() for label in row.slot_holders),
        pools=tuple(pools),
        lanes=tuple(lanes),
        unlisted=sum(row.unlisted for row in rows.values()),
    )


def _client_id(label: str, ledger: Ledger) -> str:
    """A label may end in which use of the ID it is, and which child."""
    label = label.removesuffix(ledger.mark)
    for mark in "/#":
        if label not in ledger.latest_call and label.rpartition(mark)[2].isdigit():
            label = label.rpartition(mark)[0] or label
    return label


def _lanes(
    ledger: Ledger, listed: Iterable[Request], only: Collection[str] | None
) -> tuple[Lane, ...]:
    pools = ledger.snapshot.pools
    held = {request: [0] * len(pools) for request in listed}
    for index, pool in enumerate(pools):
        for table in pool.holders:
            for name, units in table.items():
                request = ledger.holder(pool, name)
                if request and (only is None or request in held or request.label in only):
                    held.setdefault(request, [0] * len(pools))[index] += len(units)
    computed: Counter[str] = Counter()
    for work in ledger.last.work:
        computed[ledger.label(work.name)] += work.length
    return tuple(
        Lane(request.label, request.phase.value, computed[request.label], tuple(counts))
        for request, counts in held.items()
    )


def while_small(ledger: Ledger, op: Op, index: int, in_drain: bool) -> Row | None:
    """All that a short trace needs, at next to no cost to a long one."""
    is_small = index < _FIRST_ROWS and len(ledger.unsettled) <= _FIRST_LANES
    return row_of(ledger, op, in_drain) if is_small else None


def to_the_end(ledger: Ledger, op: Op, index: int, in_drain: bool) -> Row:
    return while_small(ledger, op, index, in_drain) or row_of(ledger, op, in_drain, ())


def leading_to(
    last: int, subjects: Collection[str], ledger: Ledger, op: Op, index: int, in_drain: bool
) -> Row:
    """For findings that are known to show by the transition `last`, about these requests."""
    is_whole = abs(last - index) < _LAST_ROWS and len(ledger.unsettled) <= _MOST_LANES
    return row_of(ledger, op, in_drain, None if is_whole else subjects)
