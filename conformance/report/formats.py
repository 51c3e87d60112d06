"""The report files in a campaign's folder."""

from pathlib import Path

from conformance.findings import Outcome
from conformance.report import files, html, json_result, junit, markdown

_WRITERS = {
    "result.json": json_result.search_json,
    "junit.xml": junit.xml,
    "summary.md": markdown.summary,
    "report.html": html.page,
}


def write_all(outcome: Outcome, folder: Path) -> None:
    for name, writer in _WRITERS.items():
        files.write(folder / name, writer(outcome))
