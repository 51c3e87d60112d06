"""New findings as GitHub Actions' commands, which put each on its line of a pull request's diff."""

import os
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from conformance.findings.results import Finding
from conformance.printable import one_line


def for_github(findings: Iterable[Finding], strict: bool) -> Iterator[str]:
    """There are none anywhere else."""
    for finding in findings if os.environ.get("GITHUB_ACTIONS") == "true" else ():
        if finding.is_new and finding.where:
            file, _, line = finding.where[0].rpartition(":")
            level = "error" if finding.fails(strict) else "warning"
            title = f"vllm-conformance: {finding.signature.invariant}"
            message = one_line(finding.violation.message.partition("\n")[0]).replace("%", "%25")
            yield f"::{level} file={_value(file)},line={line},title={_value(title)}::{message}"


def _value(text: str) -> str:
    return "".join(quote(each) if each in "%:," else each for each in one_line(text))
