"""Draft a one-screen bug report in Markdown, for a person to finish and post."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from conformance.export.case import title_of
from conformance.export.patch import Patch
from conformance.findings.results import Finding, Result
from conformance.findings.timeline import Row
from conformance.printable import one_line
from conformance.report import text, wording
from conformance.report.markdown import block, span
from conformance.report.rows import burst_label

_STAND_INS = {
    "cpu": "with no GPU: vLLM's engine, scheduler and GPU model runner ran on stand-in kernels",
    "sim": "with no GPU: vLLM's engine and scheduler ran over a stand-in for the worker",
}
_MOST_OPERATIONS, _MOST_NAMED, _STACK_LINES = 18, 4, 5
_CHANGES = {"preempted": "is preempted", "ended": "ends", "awaiting input": "awaits input"}


def draft(finding: Finding, result: Result, script: str, patch: Patch | None) -> str:
    trace = finding.trace
    facts = [text.engine_line(result), *result.notes]
    facts.append(", ".join(f"{name}={value}" for name, value in trace.engine.items()))
    if trace.expect and trace.expect.vllm:
        facts.append(f"Affected, according to the trace: {' or '.join(trace.expect.vllm)}")
    if trace.expect and trace.source:
        facts.append(f"Already reported: {trace.source}")
    where = "This was seen on an accelerator."
    if result.backend in _STAND_INS:
        where = f"This was seen {_STAND_INS[result.backend]}. It has not been run on a GPU."
    events = [
        *_timeline_lines(finding.timeline),
        finding.violation.message.partition("\n")[0],
        *finding.violation.detail.rstrip().splitlines()[-_STACK_LINES:],
    ]
    parts = [
        f"# [Bug]: {span(title_of(finding))}",
        "<!-- A draft. Before you post it, search for an earlier report, check it for private "
        "paths and IDs, attach the script, and add the output of vLLM's collect_env.py. -->",
        _block_of(facts),
        _block_of(events),
        " ".join((*(wording.impact_lines(finding.impact) if finding.impact else ()), where)),
        "This needs only vLLM, and fails where the bug shows:",
        _block_of([script]),
    ]
    if patch:
        parts.append("It goes away with this change, which is not fit to merge:")
        parts.append(_block_of([*(f"In {each}" for each in patch.places), *patch.diff.split("\n")]))
    return "\n\n".join(parts) + "\n"


def _block_of(lines: Sequence[str]) -> str:
    return block("\n".join(one_line(line) for line in lines if line))


def _timeline_lines(rows: Sequence[Row]) -> list[str]:
    lines = []
    for line, alike in groupby(_line(rows, place) for place in range(len(rows))):
        times = len(list(alike))
        lines.append(line + f" ({times} times)" * (times > 1))
    if (left_out := len(lines) - _MOST_OPERATIONS) > 0:
        lines[:left_out] = [f"({wording.counted(left_out, 'earlier line')} left out)"]
    return lines


def _line(rows: Sequence[Row], place: int) -> str:
    happened = list(_what_happened(rows[place], rows[place - 1] if place else None))
    if len(happened) > _MOST_NAMED:
        happened[_MOST_NAMED:] = [f"and {len(happened) - _MOST_NAMED} more"]
    return ": ".join(
        filter(None, (burst_label(rows, range(place, place + 1)), ", ".join(happened)))
    )


def _what_happened(row: Row, before: Row | None) -> Iterator[str]:
    was = {lane.label: lane.phase for lane in before.lanes} if before else {}
    for lane in row.lanes:
        if lane.computed:
            yield f"{lane.label} runs {wording.counted(lane.computed, 'token')}"
        if lane.phase in _CHANGES and lane.phase != was.get(lane.label):
            yield f"{lane.label} {_CHANGES[lane.phase]}"
