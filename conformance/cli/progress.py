"""Show how a search is going: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from conformance.cli.output import say
from conformance.machines.search import Search

_LOG_EVERY_SECONDS = 30


def _status(search: Search) -> str:
    result = search.result
    known = sum(finding.known_as is not None for finding in result.findings)
    return (
        f"{result.seconds:.0f}/{search.plan.seconds:g} s, {result.transitions:,} transitions, "
        f"{len(result.findings) - known} new, {known} known: {search.activity}"
    )


@contextmanager
def progress_display(seconds: float) -> Iterator[Callable[[Search], None]]:
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (BarColumn(bar_width=16), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("starting the engine", total=seconds)
            yield lambda s: bar.update(task, completed=s.result.seconds, description=_status(s))
        return
    due = time.monotonic() + _LOG_EVERY_SECONDS

    def log(search: Search) -> None:
        nonlocal due
        if time.monotonic() >= due or search.activity != "searching":
            say(_status(search))
            due = time.monotonic() + _LOG_EVERY_SECONDS

    yield log
