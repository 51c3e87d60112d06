"""Lay out a timeline for the HTML report: which requests and transitions to show, and each cell.

The chart's size is bounded. It keeps the requests that the finding is about, the transitions at
which they changed, and the last transitions before the failure.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from conformance.findings.results import Finding
from conformance.findings.timeline import Lane, Row
from conformance.report import wording
from conformance.report.rows import burst_label, bursts

MOST_LANES = 5
MOST_LINES = 28
_LAST_LINES = 10
_OVERVIEW_POINTS = 160


class Cell(NamedTuple):
    """One request, after one transition."""

    phase: str
    remark: str  # for an ended request, whether the worker has been told
    is_change: bool  # of phase or remark
    computed: int
    holds: str


class Gauge(NamedTuple):
    held: int
    capacity: int
    change: int


class Line(NamedTuple):
    number: int
    left_out: int  # transitions between the line above and this one
    operation: str
    cells: list[Cell | None]
    others: int  # requests that have no lane here
    gauges: list[Gauge | None]


class Curve(NamedTuple):
    """One pool over the whole timeline."""

    pool: str
    capacity: int
    peaks: list[int]  # the maximum of each interval, so that a brief exhaustion shows


class Chart(NamedTuple):
    lanes: list[str]
    subjects: set[str]  # the lanes that the finding is about
    hidden_lanes: int
    pools: list[str]
    lines: list[Line]
    overview: list[Curve]  # only where transitions are left out


def chart(finding: Finding) -> Chart:
    rows = finding.timeline
    changes = _changes(rows)
    about = set(finding.violation.requests)
    # The children of a request with `n` above 1 are "a/0", "a/1", ...
    subjects = {label for label in changes if {label, label.rpartition("/")[0]} & about}
    labels = _with_lanes(changes, subjects)
    followed = [label for label in labels if label in subjects] or labels
    shown = _shown(rows, {index for label in followed for index in changes[label]})
    pools = [name for name, _, _ in rows[-1].pools]
    is_whole = sum(map(len, shown)) == len(rows)
    return Chart(
        labels,
        subjects,
        len(changes) - len(labels),
        pools,
        list(_lines(rows, shown, labels, pools)),
        [] if is_whole else [_curve(rows, pool) for pool in pools],
    )


def _changes(rows: Sequence[Row]) -> dict[str, list[int]]:
    """For each request, in order of arrival, the rows where it arrived, changed phase or left."""
    changes: dict[str, list[int]] = {}
    before: set[tuple[str, str, bool]] = set()
    for index, row in enumerate(rows):
        pending = set(row.pending)
        states = [(lane.label, lane.phase, lane.label in pending) for lane in row.lanes]
        now = set(states)
        for label, _, _ in [*(state for state in states if state not in before), *before - now]:
            changes.setdefault(label, []).append(index)
        before = now
    return changes


def _with_lanes(changes: dict[str, list[int]], subjects: set[str]) -> list[str]:
    if len(changes) <= MOST_LANES:
        return list(changes)
    # Of requests that change in the same rows, only one is shown.
    groups: dict[object, str] = {}
    for label, indices in changes.items():
        groups.setdefault(label if label in subjects else tuple(indices[1:]), label)
    by_interest = sorted(
        groups.values(), key=lambda label: (label not in subjects, -changes[label][-1])
    )
    return [label for label in changes if label in by_interest[:MOST_LANES]]


def _shown(rows: Sequence[Row], eventful: set[int]) -> list[range]:
    """The rows behind each line of the chart. The failing row always has its own line."""
    if len(rows) <= MOST_LINES:
        return [range(index, index + 1) for index in range(len(rows))]
    lines = [*bursts(rows[:-1]), range(len(rows) - 1, len(rows))]
    if len(lines) <= MOST_LINES:
        return lines
    earlier = [line for line in lines[:-_LAST_LINES] if not eventful.isdisjoint(line)]
    room = MOST_LINES - _LAST_LINES - 1
    return [*earlier[:1], *earlier[1:][-room:], *lines[-_LAST_LINES:]]


def _lines(
    rows: Sequence[Row], shown: list[range], labels: list[str], pools: list[str]
) -> Iterator[Line]:
    for above, burst in pairwise([range(0), *shown]):
        row, before = rows[burst[-1]], rows[burst.start - 1] if burst.start else None
        yield Line(
            burst.start + 1,
            burst.start - above.stop,
            burst_label(rows, burst),
            [_cell(row, before, label) for label in labels],
            sum(lane.label not in labels for lane in row.lanes) + row.unlisted,
            [_gauge(row, before, pool) for pool in pools],
        )


def _lane(row: Row | None, label: str) -> Lane | None:
    return next((lane for lane in row.lanes if lane.label == label), None) if row else None


def _cell(row: Row, before: Row | None, label: str) -> Cell | None:
    lane, earlier = _lane(row, label), _lane(before, label)
    if lane is None:
        # A request that ends and is released in one transition has no lane after it.
        was_live = earlier is not None and earlier.phase != "ended"
        if not was_live and label not in row.delivered:
            return None
        lane = Lane(label, "ended", 0, ())
    state = _state(row, lane)
    is_change = not (before and earlier) or state != _state(before, earlier)
    return Cell(*state, is_change, lane.computed, _holds(row, lane))


def _state(row: Row, lane: Lane) -> tuple[str, str]:
    if lane.label in row.delivered:
        return lane.phase, "ID delivered"
    if lane.label in row.pending:
        return lane.phase, "ID pending"
    return lane.phase, "ID not pending" if lane.phase == "ended" and any(lane.held) else ""


def _holds(row: Row, lane: Lane) -> str:
    names = [name for name, _, _ in row.pools]
    units = [name.rpartition(" ")[2] for name in names]
    # The first pool of blocks has "blocks"; a second needs its whole name.
    nouns = [names[i] if unit in units[:i] else unit for i, unit in enumerate(units)]
    held = zip(lane.held, nouns, strict=False)
    return ", ".join(wording.counted(n, noun.removesuffix("s")) for n, noun in held if n)


def _level(row: Row | None, pool: str) -> tuple[int, int] | None:
    pools = row.pools if row else ()
    return next(((held, capacity) for name, held, capacity in pools if name == pool), None)


def _gauge(row: Row, before: Row | None, pool: str) -> Gauge | None:
    level, (earlier, _) = _level(row, pool), _level(before, pool) or (0, 0)
    return Gauge(*level, level[0] - earlier) if level else None


def _curve(rows: Sequence[Row], pool: str) -> Curve:
    held, capacities = zip(*(_level(row, pool) or (0, 0) for row in rows), strict=True)
    points = min(len(held), _OVERVIEW_POINTS)
    edges = [point * len(held) // points for point in range(points + 1)]
    return Curve(pool, max(capacities), [max(held[a:b]) for a, b in pairwise(edges)])
