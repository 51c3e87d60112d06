"""The files through which a watched process reports. None holds anything of a request's content.

Each process has a status, which it replaces whole, and a journal of what arrived and when. The
journal is in two files, of which the older is dropped as the newer fills.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from conformance.check.violations import Violation
from conformance.watch import CHECKS_VARIABLE, FOLDER_VARIABLE, SAMPLED, SPOOL_VARIABLE

PREFIX = ".watch-"
STATUS, JOURNAL, OLDER_JOURNAL, STACK = ".status", ".journal", ".older", ".stack"
_JOURNAL_BYTES, _MOST_REQUESTS = 1 << 19, 8


class Sighting(TypedDict):
    """The first violation with its signature in one process."""

    signature: list[str]
    message: str
    requests: list[str]
    severity: Any
    detail: str
    count: int
    time: float
    part: str  # the scheduler, a worker or the front end
    engine: int  # which of its process's, or 0
    step: int
    test: str | None


def current_test() -> str | None:
    """The one that pytest is running, if any."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] or None


def sighting_of(violation: Violation, part: str, engine: int = 0, step: int = 0) -> Sighting:
    return Sighting(
        signature=list(violation.signature),
        message=violation.message,
        requests=list(violation.requests[:_MOST_REQUESTS]),
        severity=violation.severity,
        detail=violation.detail,
        count=1,
        time=time.time(),
        part=part,
        engine=engine,
        step=step,
        test=current_test(),
    )


class Status(TypedDict):
    pid: int
    python: str
    vllm: str
    models: list[str]
    device: str
    engines: int
    transitions: int
    reached: dict[str, int]
    skipped: dict[str, str]
    lost: dict[str, str]  # each probe that is switched off, and why
    notes: list[str]
    sightings: list[Sighting]


def create_in(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder.absolute()))


def find_or_create() -> Path:
    """With no `watch` command around it, the first process starts one beside itself."""
    if SPOOL_VARIABLE not in os.environ:
        others = dict(os.environ)
        spool = create_in(Path(others.pop(FOLDER_VARIABLE)))
        command = [sys.executable, "-m", "conformance", "watch", f"--out={spool.parent}"]
        command += [f"--checks={others.get(CHECKS_VARIABLE) or SAMPLED}"]
        command += ["--beside", str(os.getpid()), str(spool)]
        # The shell lets go of it, so that it is no child of vLLM's and may outlive a crash.
        with (spool.parent / "watch.log").open("wb") as log:
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                env=others,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                check=True,
            )
        os.environ[SPOOL_VARIABLE] = str(spool)
    return Path(os.environ[SPOOL_VARIABLE])


def write_status(stem: Path, status: Status) -> None:
    (partial := stem.with_suffix(".partial")).write_text(json.dumps(status))
    partial.replace(stem.with_suffix(STATUS))


def statuses_in(spool: Path, but_for: Container[Path] = ()) -> Iterator[tuple[Path, Status]]:
    """Each with the stem of its process's files."""
    for path in sorted(spool.glob(f"*{STATUS}")):
        with suppress(FileNotFoundError):
            if (stem := path.with_suffix("")) not in but_for:
                yield stem, json.loads(path.read_bytes())


class Journal:
    """Each line is written through at once, so that it outlives any end of its process."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._file = stem.with_suffix(JOURNAL).open("ab", buffering=0)
        self.generation = self._size = 0

    def append(self, entry: dict[str, object]) -> None:
        self._size += self._file.write(f"{json.dumps(entry, separators=(',', ':'))}\n".encode())
        if self._size > _JOURNAL_BYTES:
            self._file.close()
            (path := self._stem.with_suffix(JOURNAL)).replace(self._stem.with_suffix(OLDER_JOURNAL))
            self._file = path.open("ab", buffering=0)
            self.generation, self._size = self.generation + 1, 0


def read_journal(stem: Path) -> list[dict[str, Any]]:
    texts: list[bytes] = []
    # The newer is read first. If they change places meanwhile, it is read twice and not skipped.
    for suffix in (JOURNAL, OLDER_JOURNAL):
        with suppress(FileNotFoundError):
            text = stem.with_suffix(suffix).read_bytes()
            texts = [text] if texts and text.startswith(texts[0] or b"-") else [text, *texts]
    # What follows the last line's end is still being written.
    return [json.loads(line) for text in texts for line in text.split(b"\n")[:-1]]
