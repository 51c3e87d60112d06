from dataclasses import dataclass, replace

from conformance.findings.timeline import Lane
from conformance.report import lanes
from conformance.trace.ops import OP_NAMES, Abort, Add, Step
from tests.outcomes import leak, long_finding, row


def test_a_lane_shows_a_finished_id_being_dropped():
    chart = lanes.chart(leak())
    assert [line.cells[0] for line in chart.lines] == [
        ("waiting", "", True, 0, ""),
        ("decoding", "", True, 5, "1 slot, 2 blocks"),
        ("ended", "ID pending", True, 1, "1 slot"),
        ("ended", "ID not pending", True, 0, "1 slot"),
    ]
    assert [line.gauges[1].change for line in chart.lines] == [0, 2, -2, 0]


def test_a_request_that_ends_holding_nothing_is_seen_to_end():
    rows = (row(Add("a", 1, 1), Lane("a", "waiting", 0, (0, 0))), row(Abort("a")), row(Step()))
    cells = [line.cells[0] for line in lanes.chart(leak(timeline=rows)).lines]
    assert [cell and cell.phase for cell in cells] == ["waiting", "ended", None]


def test_a_long_timeline_keeps_the_story_of_the_request_at_fault():
    chart = lanes.chart(long_finding(2000, 200))
    assert len(chart.lines) <= lanes.MOST_LINES
    assert len(chart.lanes) == lanes.MOST_LANES == 200 - chart.hidden_lanes
    cells = {line.number: line.cells[chart.lanes.index("r7")] for line in chart.lines}
    changes = {number: cell.phase for number, cell in cells.items() if cell.is_change}
    assert changes == {15: "waiting", 16: "decoding", 1001: "preempted"}
    assert chart.lines[-1].number == sum(1 + line.left_out for line in chart.lines) == 2000
    assert max(chart.overview[1].peaks) == 600


def test_a_crowd_takes_one_line_and_one_lane():
    waiting = [Lane(f"a{n}", "waiting", 0, (0, 0)) for n in range(100)]
    rows = [row(Add(lane.label, 1, 1), *waiting[: n + 1]) for n, lane in enumerate(waiting)]
    rows.append(row(Step(), *(lane._replace(phase="decoding") for lane in waiting)))
    chart = lanes.chart(leak(timeline=tuple(rows)))
    assert chart.lanes == ["a0"]
    assert [(line.operation, line.others) for line in chart.lines] == [
        ("add a0 (1 token, max 1) and 99 more", 99),
        ("step", 99),
    ]


def test_a_finding_about_a_call_is_about_its_children():
    children = (Lane(label, "waiting", 0, (0, 0)) for label in ("a/0", "a/1", "b"))
    finding = replace(leak(), timeline=(row(Step(), *children),))
    assert lanes.chart(finding).subjects == {"a/0", "a/1"}


def test_an_operation_added_later_has_a_label(monkeypatch):
    @dataclass
    class Evict:
        id: str

    class Sleep:
        pass

    monkeypatch.setitem(OP_NAMES, Evict, "evict")
    monkeypatch.setitem(OP_NAMES, Sleep, "sleep")
    chart = lanes.chart(leak(timeline=(row(Evict("a")), row(Sleep()))))
    assert [line.operation for line in chart.lines] == ["evict a", "sleep"]
