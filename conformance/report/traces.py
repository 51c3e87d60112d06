"""Save findings as trace files."""

import os
import tempfile
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from conformance.findings import Finding
from conformance.trace.errors import BadInput
from conformance.trace.model import Expect
from conformance.trace.write import dumps


def prepare_folder(folder: Path) -> None:
    """Fail before the search, and not after it with its findings in hand."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from None


def save(finding: Finding, folder: Path) -> None:
    """The name follows from the content, so no earlier run's trace is ever overwritten."""
    signature = finding.signature
    title = finding.violation.message.partition("\n")[0][:200]
    text = dumps(replace(finding.trace, title=title, expect=Expect(*signature)))
    content = text.encode(errors="backslashreplace")
    path = folder / f"{signature.invariant}-{signature.kind}-{sha256(content).hexdigest()[:8]}.toml"
    partial = path.with_suffix(f".{os.getpid()}.part")
    partial.write_bytes(content)
    partial.replace(path)
    finding.path = path
