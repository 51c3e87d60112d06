"""Read the corpus that earlier releases kept in a campaign's folder: one trace per file."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from conformance.errors import BadInput
from conformance.trace.model import Trace
from conformance.trace.read import read_trace

_NAMES = "corpus/" + "[0-9a-f]" * 12 + ".trace"


def read(folder: Path, extra_settings: Collection[str]) -> list[Trace]:
    """Unreadable traces are skipped, since the corpus holds no finding."""
    traces = []
    for path in sorted(folder.glob(_NAMES)):
        with suppress(BadInput):
            traces.append(read_trace(path, extra_settings))
    return [trace for trace in traces if trace.model]
