"""Findings and results as plain text, for the terminal and for pytest."""

import shlex
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.cells import cell_len

from conformance.findings import Aftermath, Finding, Replay, Result, Row
from conformance.trace.ops import OP_NAMES, Abort, Add, Append, ResetPrefixCache, Step

_MOST_ROWS = 30
_MOST_NAMES = 4
_STACK_LINES = 14


def printable(text: str) -> str:
    """IDs and exception text are the user's or vLLM's, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def engine_line(result: Result) -> str:
    return f"vLLM {result.vllm}, {result.model}, {result.backend} backend"


def headline(finding: Finding) -> str:
    violation = finding.violation
    warning = " (warning)" if violation.severity == "warning" else ""
    times = f" [{finding.count} times]" if finding.count > 1 else ""
    first_line = violation.message.partition("\n")[0]
    return printable(f"{finding.signature.invariant}{warning}: {first_line}{times}")


def describe_finding(finding: Finding, result: Result, replay_flags: Sequence[str] | None) -> str:
    """`replay_flags` end the command that replays it. With None, no command is shown."""
    signature = finding.signature
    lines = [
        headline(finding),
        f"{engine_line(result)}{', async front' if finding.trace.front == 'async' else ''}",
        f"Signature: {signature.kind}; {signature.cause}",
    ]
    if finding.known_as:
        lines.append(f"Known: {finding.known_as}")
    if finding.confirmation:
        lines.append(f"This finding {finding.confirmation}.")
    if finding.timeline:
        lines += ["", *_timeline(finding.timeline, f"{signature.kind}")]
    if stack := finding.violation.detail.rstrip().splitlines()[-_STACK_LINES:]:
        lines += ["", *(f"    {line}" for line in stack)]
    if finding.path and replay_flags is not None:
        path = str(finding.path)
        words = ["vllm-conformance", "replay", f"./{path}" if path[0] == "-" else path]
        lines += ["", f"Replay: {shlex.join([*words, *replay_flags])}"]
    return printable("\n".join(lines))


def describe_search(result: Result, seed: int, replay_flags: Sequence[str]) -> str:
    new = [finding for finding in result.findings if not finding.known_as]
    known = [finding for finding in result.findings if finding.known_as]
    parts = [describe_finding(finding, result, replay_flags) for finding in new]
    if known:
        lines = (f"  {finding.count:>6}  {finding.known_as}" for finding in known)
        parts.append("\n".join(["Known findings, and how often each was seen:", *lines]))
    parts.append(describe_reach(result))
    parts.append(
        "\n".join(
            [
                *_remarks(result),
                f"{engine_line(result)}, seed {seed}: {result.transitions:,} transitions in "
                f"{result.seconds:.0f} s; {len(new)} new, {len(known)} known",
            ]
        )
    )
    return printable("\n\n".join(parts))


def describe_reach(result: Result) -> str:
    lines = (
        f"  {times or 'never':>6}  {situation}"
        for situation, times in sorted(result.reached.items())
    )
    return "\n".join(["Reached:", *lines])


def describe_replay(replay: Replay) -> str:
    result = replay.result
    roots = [finding for finding in result.findings if not finding.follows]
    # Beside an error, a warning gets one line.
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
    name = replay.path.stem if replay.path else "trace"
    closing = [
        *_remarks(result),
        *([f"The fronts disagree: {replay.disagreement}"] if replay.disagreement else []),
        f"{name} ({replay.trace.front} front) on {engine_line(result)}: {verdict}",
    ]
    return printable("\n\n".join([*parts, "\n".join(closing)]))


def _remarks(result: Result) -> list[str]:
    skips = [f"Not checked: {name}, as {why}" for name, why in result.skipped.items()]
    return [*(f"Note: {note}" for note in result.notes), *skips]


def _aftermath(aftermath: Aftermath) -> str:
    held = [str(count) for count in aftermath.held]
    climb = ", ".join(held if len(held) <= 8 else [*held[:4], "...", *held[-2:]])
    lines = [
        f"Repeated with new IDs, it leaves {climb} of {aftermath.capacity} {aftermath.pool} held."
    ]
    if aftermath.ending:
        lines.append(f"In round {len(held) + 1}: {aftermath.ending}")
    return "\n".join(lines)


def _timeline(rows: Sequence[Row], mark: str) -> list[str]:
    pools = [name for name, _, _ in rows[-1].pools]
    table = [["", "operation", "live", "pending", *pools]]
    for _, alike in groupby(enumerate(rows, 1), key=lambda pair: _burst(*pair)):
        (number, first), *rest = alike
        row = rest[-1][1] if rest else first
        held = {name: f"{used}/{capacity}" for name, used, capacity in row.pools}
        more = f" and {len(rest)} more" if rest else ""
        cells = [_operation(first) + more, _names(row.live), _names(row.pending)]
        table.append([str(number), *cells, *(held.get(name, "") for name in pools)])
    if len(table) > _MOST_ROWS:
        table[6 : 6 - _MOST_ROWS] = [["...", *[""] * (len(table[0]) - 1)]]
    table = [[printable(cell).replace("\n", "\\n") for cell in line] for line in table]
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


def _burst(number: int, row: Row) -> object:
    """Adds that differ only in the number that ends their ID share a line."""
    op = row.op
    if isinstance(op, Add) and op.id[-1].isdigit():
        return (op.id.rstrip("0123456789"), op.prompt, op.max_tokens)
    return number


def _operation(row: Row) -> str:
    match op := row.op:
        case Add():
            traits = [
                f"{op.prompt} token{'' if op.prompt == 1 else 's'}",
                f"max {op.max_tokens}",
                f"n {op.n}" * (op.n > 1),
                f"priority {op.priority}" * bool(op.priority),
                f"stop at {op.stop_after}" * bool(op.stop_after),
                f"{op.prefix.tokens} from {op.prefix.of}" if op.prefix else "",
                "resumable" * op.resumable,
            ]
            text = f"add {op.id} ({', '.join(filter(None, traits))})"
        case Step():
            text = {
                "idle step": "step (nothing scheduled)",
                "multi-step": "step (same decision)",
            }.get(row.sort, "step")
        case Abort():
            text = f"abort {op.id}"
        case Append():
            text = f"append to {op.id} ({op.prompt} tokens)"
        case ResetPrefixCache(force=True):
            text = "reset_prefix_cache (force)"
        case _:
            text = OP_NAMES[type(op)]
    return f"drain: {text}" if row.in_drain else text


def _names(names: Iterable[str]) -> str:
    listed = list(names)
    if len(listed) <= _MOST_NAMES:
        return " ".join(listed)
    return f"{' '.join(listed[:2])} +{len(listed) - 2}"
