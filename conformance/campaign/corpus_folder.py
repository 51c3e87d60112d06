"""Read and write the corpus in a campaign's folder: one trace per file, named by its hash."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from conformance.errors import BadInput
from conformance.report import atomic_files
from conformance.trace.model import Trace
from conformance.trace.read import read_trace
from conformance.trace.write import dumps
from conformance.triage.shrink_passes import merged

MOST_FROM_A_RUN, _MOST_KEPT = 300, 600
_SUFFIX = ".trace"  # so that replaying the folder replays only its findings
_NAMES = "corpus/" + "[0-9a-f]" * 12 + _SUFFIX


def read(folder: Path, extra_settings: Collection[str]) -> list[Trace]:
    """Unreadable traces are skipped: the corpus only guides a search, and holds no finding."""
    traces = []
    for path in sorted(folder.glob(_NAMES)):
        with suppress(BadInput):
            traces.append(read_trace(path, extra_settings))
    return [trace for trace in traces if trace.model]


def add(folder: Path, traces: Iterable[Trace]) -> None:
    """Write these traces, and delete the oldest files beyond the limit. May raise OSError."""
    for trace in traces:
        text = dumps(replace(trace, ops=merged(trace.ops)))
        name = sha256(text.encode(errors="replace")).hexdigest()[:12]
        (path := folder / "corpus" / f"{name}{_SUFFIX}").parent.mkdir(exist_ok=True)
        atomic_files.write(path, text, is_durable=False)
    # Another campaign may be deleting the same files.
    with suppress(FileNotFoundError):
        for path in sorted(folder.glob(_NAMES), key=lambda p: -p.stat().st_mtime)[_MOST_KEPT:]:
            path.unlink()
