"""Show a search's progress: a bar on a terminal, or a periodic line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from conformance.check.violations import Signature
from conformance.cli.output import say
from conformance.findings.results import COMPARED, Outcome
from conformance.report.wording import known_bugs, signature_line

_LOG_EVERY_SECONDS = 30


@contextmanager
def progress_display(
    seconds: float, transitions: float
) -> Iterator[Callable[[Outcome, str], None]]:
    announced: set[Signature] = set()
    due = time.monotonic() + _LOG_EVERY_SECONDS
    limit = f"/{seconds:g}" if seconds < inf else ""
    console = Console(stderr=True)
    columns = (BarColumn(bar_width=16), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("starting", total=1)

    def update(outcome: Outcome, activity: str) -> None:
        nonlocal due
        for finding in outcome.new:
            if finding.signature not in announced:
                announced.add(finding.signature)
                say(f"Found {signature_line(finding.signature)}")
        result = outcome.result
        found = f"{len(outcome.new)} new, {len(known_bugs(outcome))} known"
        found = f"{len(result.differences)} differ" if COMPARED in result.reached else found
        status = (
            f"{result.seconds:.0f}{limit} s, {result.transitions:,} transitions, "
            f"{found}: {activity}"
        )
        share = max(result.seconds / seconds, result.transitions / transitions)
        bar.update(task, completed=share, description=status)
        if not console.is_interactive and time.monotonic() >= due:
            say(status)
            due = time.monotonic() + _LOG_EVERY_SECONDS

    if console.is_interactive:
        with bar:
            yield update
    else:
        yield update
