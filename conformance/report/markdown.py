"""Write a run as a GitHub job summary, in Markdown.

Text that is not ours goes into code spans and code blocks. Backslashes would stop Markdown, but
not what GitHub adds to it: mentions, issue links, emoji and formulas.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import count

from conformance.findings.results import Finding, Outcome, Status
from conformance.printable import one_line, printable
from conformance.report import counters, text, wording
from conformance.report.excerpts import excerpt, shorten

# GitHub rejects a summary of over 1 MiB. These budgets, in bytes, add up to less.
_FINDINGS_BUDGET = 500_000
_LIST_BUDGET = 40_000
_MOST_LINES = 70
_MOST_IN_SPAN = 500
_MARKS = {
    Status.PASSED: "✅",
    Status.FAILED: "❌",
    Status.INCONCLUSIVE: "❔",
    Status.INCOMPLETE: "⚠️",
}


def summary(outcome: Outcome) -> str:
    result, verdict = outcome.result, wording.verdict(outcome)
    parts = [f"## {_MARKS[verdict.status]} vllm-conformance · {verdict}"]
    if outcome.problem:
        parts.append(block(excerpt(outcome.problem, 20)))
    parts.append(f"{span(text.run_line(outcome))}\\\n{span(wording.schedule(outcome))}")
    if new := wording.worst_first(outcome):
        findings = (_finding(finding, outcome) for finding in new)
        parts += [f"### {wording.NEW}", *_within(_FINDINGS_BUDGET, findings, len(new))]
    lists = {
        **wording.lists(outcome),
        wording.QUIET: list(map(wording.quiet_line, outcome.quiet_entries)),
        wording.GONE: list(map(wording.gone_line, outcome.gone)),
        wording.KNOWN: wording.known_lines(outcome),
        "Remarks": wording.remarks(result),
        "Never reached": counters.never_reached(result),
    }
    for title, lines in lists.items():
        if lines:
            items = (f"- {span(line)}" for line in lines)
            parts += [f"### {title}", "\n".join(_within(_LIST_BUDGET, items, len(lines)))]
    if result.reached:
        groups = ("\n".join([title, *lines]) for title, lines in text.reach_lines(result).items())
        reach = block(excerpt("\n".join(groups), _MOST_LINES, 100))
        parts += ["<details><summary>What the search reached</summary>", reach, "</details>"]
    return "\n\n".join(parts) + "\n"


def _finding(finding: Finding, outcome: Outcome) -> str:
    parts = [
        f"#### {span(wording.signature_line(finding.signature))}",
        block(excerpt(text.describe_finding(finding, outcome.result, None), _MOST_LINES)),
    ]
    if finding.path:
        parts += [
            f"Replay its {wording.counted(len(finding.trace.ops), 'operation')}:",
            block(wording.replay_command(finding.path, outcome.replay_flags)),
        ]
    return "\n\n".join(parts)


def _within(budget: int, pieces: Iterable[str], total: int) -> Iterator[str]:
    for shown, piece in enumerate(pieces):
        budget -= len(piece.encode()) + 2
        if budget < 0:
            yield f"\nThere is no room here for {total - shown:,} more. `result.json` has them all."
            return
        yield piece


def span(line: str) -> str:
    line = one_line(shorten(line, _MOST_IN_SPAN))
    # Only a run of exactly as many backticks ends a span.
    runs = set(map(len, re.findall("`+", line)))
    fence = "`" * next(length for length in count(1) if length not in runs)
    return f"{fence} {line} {fence}"


def block(lines: str) -> str:
    """An indented code block, since no content can close one, unlike a fenced block."""
    return "\n".join(f"    {line}" for line in printable(lines).split("\n"))
