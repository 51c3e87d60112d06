"""Save findings as trace files."""

import tempfile
from collections.abc import Collection, Iterable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from conformance.check.violations import Signature
from conformance.errors import BadInput
from conformance.findings.results import Difference, Finding
from conformance.report import atomic_files
from conformance.trace.model import Expect, Trace
from conformance.trace.write import dumps


def prepare_folder(folder: Path) -> None:
    """Check that the folder is writable before the search, so that no finding is lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from None


def save(finding: Finding, folder: Path) -> bool:
    """Returns whether the file is new. Its name has a hash of its content, so none is replaced."""
    signature = finding.signature
    title = finding.violation.message.partition("\n")[0][:200]
    text = dumps(replace(finding.trace, title=title, expect=Expect(*signature)))
    digest = sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
    path = folder / f"{signature.invariant}-{signature.kind}-{digest}.toml"
    if is_new := not path.exists():
        atomic_files.write(path, text)
    finding.path = path
    return is_new


def save_difference(difference: Difference, folder: Path) -> None:
    text = dumps(replace(difference.trace, title=f"{difference.what} differs", expect=None))
    digest = sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
    difference.path = folder / f"difference-{digest}.toml"
    atomic_files.write(difference.path, text)


class Saver:
    """Saves findings again as they shrink, and removes only the files that it has made itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made: set[Path] = set()
        self._saved: dict[Signature, tuple[Trace, Path]] = {}

    def save(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            trace, path = self._saved.get(finding.signature, (None, None))
            if trace == finding.trace and path and path.exists():
                finding.path = path
                continue
            is_new = save(finding, self._folder)
            assert finding.path
            self._saved[finding.signature] = (finding.trace, finding.path)
            if is_new:
                self._made.add(finding.path)

    def remove_longer(self, but_for: Collection[Path] = ()) -> None:
        for path in self._made - {*but_for, *(path for _, path in self._saved.values())}:
            path.unlink(missing_ok=True)
            self._made.remove(path)
