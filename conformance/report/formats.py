"""Write or remove the report files in a campaign's folder."""

from pathlib import Path

from conformance.findings.results import Outcome
from conformance.report import atomic_files, html, json_result, junit, markdown

_WRITERS = {
    "result.json": json_result.search_json,
    "junit.xml": junit.xml,
    "summary.md": markdown.summary,
    "report.html": html.page,
}


def write_all(outcome: Outcome, folder: Path) -> None:
    """If one cannot be written, all are removed, so that none is left from an earlier run."""
    try:
        for name, writer in _WRITERS.items():
            atomic_files.write(folder / name, writer(outcome))
    except OSError:
        remove_all(folder)
        raise


def remove_all(folder: Path) -> None:
    for name in _WRITERS:
        (folder / name).unlink(missing_ok=True)
