"""Findings and results as plain text, for the terminal and for pytest."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from conformance.findings.results import Aftermath, Finding, Outcome, Replay, Result
from conformance.findings.timeline import Row
from conformance.printable import one_line, printable
from conformance.report import counters, wording
from conformance.report.rows import burst_label, bursts

_MOST_ROWS = 30
_MOST_NAMES = 4
_STACK_LINES = 14
_SCREEN, _MOST_LISTED = 25, 3
_REMARKS = _NOTE, _NOT_CHECKED = "Note", "Not checked"


def _lines(lines: Iterable[str], between: str = "\n") -> str:
    return between.join(map(one_line, lines))


def engine_line(result: Result) -> str:
    against = f" against {result.baseline}" if result.baseline else ""
    return f"vLLM {result.vllm}{against}, {result.model}, {result.backend} backend"


def headline(finding: Finding) -> str:
    violation = finding.violation
    warning = " (warning)" if violation.severity == "warning" else ""
    times = f" [{finding.count} times]" if finding.count > 1 else ""
    first_line = violation.message.partition("\n")[0]
    return printable(f"{finding.signature.invariant}{warning}: {first_line}{times}")


def describe_finding(finding: Finding, result: Result, replay_flags: Sequence[str] | None) -> str:
    """`replay_flags` are appended to the replay command. With None, no command is shown."""
    signature, replay = finding.signature, []
    if finding.path and replay_flags is not None:
        replay = [f"Replay: {wording.replay_command(finding.path, replay_flags)}"]
    lines = [
        headline(finding),
        f"{engine_line(result)}{', async front' if finding.trace.front == 'async' else ''}",
        *([f"Look at: {', '.join(finding.where)}"] if finding.where else []),
        *replay,
        f"Signature: {wording.signature_line(signature)}",
        *wording.history(finding),
    ]
    if finding.timeline:
        lines += ["", *_timeline(finding.timeline, f"{signature.kind}")]
    if stack := finding.violation.detail.rstrip().splitlines()[-_STACK_LINES:]:
        lines += ["", *(f"    {line}" for line in stack)]
    return _lines(lines)


def run_line(outcome: Outcome) -> str:
    seed = "" if outcome.watched else f", seed {outcome.seed}"
    return (
        f"{engine_line(outcome.result)}{seed}: {wording.effort(outcome)}; "
        f"{len(outcome.new)} new, {len(wording.known_bugs(outcome))} known"
    )


def describe_search(outcome: Outcome, verbose: bool = False) -> str:
    """The new findings in full, and then the rest: on one screen, unless it is `verbose`."""
    result, flags = outcome.result, outcome.replay_flags
    parts = [describe_finding(finding, result, flags) for finding in wording.worst_first(outcome)]
    lists = {
        **wording.lists(outcome),
        wording.QUIET: list(map(wording.quiet_line, outcome.quiet_entries)),
        wording.GONE: list(map(wording.gone_line, outcome.gone)),
    }
    closing = [wording.schedule(outcome), run_line(outcome), str(wording.verdict(outcome))]
    if verbose:
        lists = {wording.KNOWN: wording.known_lines(outcome), **reach_lines(result), **lists}
        parts += [_lines([f"{title}:", *lines], "\n  ") for title, lines in lists.items() if lines]
        closing[:0] = wording.remarks(result)
    else:
        lists.pop(wording.REFUSED, None)
        closing[:0] = _on_one_screen(outcome, lists, _SCREEN - len(closing))
    if outcome.problem:
        first, *rest = outcome.problem.split("\n")
        closing += [f"Problem: {first}", *(f"  | {line}" for line in rest)]
    return "\n\n".join([*parts, _lines(closing)])


def _on_one_screen(outcome: Outcome, lists: Mapping[str, list[str]], room: int) -> list[str]:
    result, by_reason = outcome.result, dict[str, list[str]]()
    for name, why in result.skipped.items():
        by_reason.setdefault(why, []).append(name)
    sections = {
        **lists,
        _NOTE: result.notes,
        _NOT_CHECKED: [f"{', '.join(names)}, as {why}" for why, names in by_reason.items()],
    }
    lines = wording.together(result)
    if never := counters.never_reached(result):
        lines.append(f"Never reached: {_some_of(never)}")
    if known := list(wording.known_bugs(outcome)):
        lines.append(f"Met {wording.counted(len(known), 'known bug')}: {_some_of(known)}")
    lines.append("--verbose lists these in full, and counts all that was reached")
    sections = {title: items for title, items in sections.items() if items}
    # The longest sections give way first, down to one line each.
    for most in range(room, 0, -1):
        shown = [line for section in sections.items() for line in _section(*section, most)]
        if len(shown) + len(lines) <= room:
            break
    return shown + lines


def _section(title: str, items: list[str], most: int) -> list[str]:
    if len(items) == 1 or (title in _REMARKS and len(items) <= most):
        return [f"{title}: {item}" for item in items]
    if len(items) < most:
        return [f"{title}:", *(f"  {item}" for item in items)]
    if most <= 2:
        return [f"{title}: {items[0]} (and {len(items) - 1:,} more)"]
    shown = [*items[: most - 2], f"and {len(items) - most + 2:,} more"]
    return [f"{title}:", *(f"  {item}" for item in shown)]


def _some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return "; ".join(names[:_MOST_LISTED]) + f"; and {more:,} more" * (more > 0)


def reach_lines(result: Result) -> dict[str, list[str]]:
    return {
        title: [f"{times or 'never':>6}  {what}" for what, times in counts.items()]
        for title, counts in counters.grouped(result).items()
    }


def describe_replay(replay: Replay) -> str:
    result = replay.result
    roots = [finding for finding in result.findings if not finding.follows]
    # If there is an error, each warning gets only one line.
    in_full = [finding for finding in roots if finding.fails(strict=False)] or roots
    parts = [describe_finding(finding, result, None) for finding in in_full]
    if followers := [f"  {headline(finding)}" for finding in result.findings if finding.follows]:
        parts.append("\n".join(["As a result:", *followers]))
    if replay.aftermath:
        parts.append(_aftermath(replay.aftermath))
    parts += [headline(finding) for finding in roots if finding not in in_full]
    count = len(result.findings)
    verdict = f"{count or 'no'} finding{'' if count == 1 else 's'}"
    if replay.trace.expect:
        verdict += f"; the expected one {'reproduces' if replay.reproduces else 'did not appear'}"
    if result.baseline:
        statuses = Counter(finding.status for finding in roots if finding.status)
        counts = [f"{times} {status}" for status, times in statuses.items()]
        verdict += "".join(f"; {each}" for each in counts + ["fixed"] * bool(result.fixed))
    if result.unproven:
        verdict += f"; incomplete, as {wording.unproven_reason(result)}"
    name = replay.path.stem if replay.path else "trace"
    closing = [
        *wording.remarks(result),
        *(f"Unproven: {line}" for line in wording.unproven_lines(result)),
        *([f"The fronts disagree: {replay.disagreement}"] if replay.disagreement else []),
        f"{name} ({replay.trace.front} front) on {engine_line(result)}: {verdict}",
    ]
    return "\n\n".join([*parts, _lines(closing)])


def _aftermath(aftermath: Aftermath) -> str:
    held = [str(count) for count in aftermath.held]
    climb = ", ".join(held if len(held) <= 8 else [*held[:4], "...", *held[-2:]])
    lines = [
        f"Repeated with new IDs, it leaves {climb} of {aftermath.capacity} {aftermath.pool} held."
    ]
    if aftermath.ending:
        lines.append(f"In round {len(held) + 1}: {aftermath.ending}")
    return _lines(lines)


def _timeline(rows: Sequence[Row], mark: str) -> list[str]:
    pools = [name for name, _, _ in rows[-1].pools]
    table = [["", "operation", "live", "pending", *pools]]
    for burst in bursts(rows):
        row = rows[burst[-1]]
        held = {name: f"{used}/{capacity}" for name, used, capacity in row.pools}
        cells = [burst_label(rows, burst), _names(row.live, row.unlisted), _names(row.pending)]
        table.append([str(burst[0] + 1), *cells, *(held.get(name, "") for name in pools)])
    if len(table) > _MOST_ROWS:
        table[6 : 6 - _MOST_ROWS] = [["...", *[""] * (len(table[0]) - 1)]]
    table = [list(map(one_line, line)) for line in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            [
                number.rjust(widths[0] + 1),
                *(c + " " * (w - cell_len(c)) for c, w in zip(cells, widths[1:], strict=True)),
            ]
        )
        for number, *cells in table
    ]
    lines[-1] += f"  <- {mark}"
    return [line.rstrip() for line in lines]


def _names(names: Sequence[str], unlisted: int = 0) -> str:
    if len(names) <= _MOST_NAMES and not unlisted:
        return " ".join(names)
    return " ".join([*names[:2], f"+{len(names[2:]) + unlisted}"])
