"""Data for the HTML report: a search's progress over time, and its coverage of vLLM by file."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from conformance.findings.results import Coverage, Result

_WIDTH, _HEIGHT, _MARGIN = 800, 160, 2


class Plot(NamedTuple):
    reached: str  # the points of a line
    found: str
    width: int = _WIDTH
    height: int = _HEIGHT


class File(NamedTuple):
    name: str
    run: int
    lines: int
    functions: list[tuple[str, Coverage]]  # those with the most missed lines first


def plot(result: Result) -> Plot | None:
    if not (result.growth and result.seconds):
        return None
    times = sorted(finding.first_seen_s for finding in result.findings)
    found = [(time, count + rise) for count, time in enumerate(times) for rise in (0, 1)]
    return Plot(_line(result.growth, result.seconds), _line(found, result.seconds))


def _line(points: Sequence[tuple[float, int]], seconds: float) -> str:
    top = points[-1][1] if points else 0
    scale = (_HEIGHT - 2 * _MARGIN) / max(top, 1)
    return " ".join(
        f"{min(time / seconds, 1) * _WIDTH:.1f},{_HEIGHT - _MARGIN - count * scale:.1f}"
        for time, count in [(0.0, 0), *points, (seconds, top)]
    )


def by_file(result: Result) -> list[File]:
    files = []
    for name, group in groupby(sorted(result.coverage.items()), lambda p: p[0].partition(":")[0]):
        functions = [(place.partition(":")[2], of) for place, of in group]
        lines = sum(of.lines for _, of in functions)
        run = lines - sum(len(of.missed) for _, of in functions)
        files.append(File(name, run, lines, sorted(functions, key=lambda p: -len(p[1].missed))))
    return files
