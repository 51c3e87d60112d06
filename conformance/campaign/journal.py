"""What a worker leaves on its own machine, for the worker that takes its place if it is lost."""

import faulthandler
import os
import pickle
import shutil
import signal
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from conformance.trace.model import Trace
from conformance.trace.ops import Op


class Journal:
    def __init__(self, name: str) -> None:
        self.folder = Path(tempfile.gettempdir(), f"vllm-conformance-{name}")
        self.last_example: Trace | None = None

    def __enter__(self) -> Self:
        self.legacy = self._read() if self.folder.exists() else None
        self.folder.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        self._operations = os.open(self.folder / "operations", flags)
        self._stacks = os.open(self.folder / "stacks", flags)
        faulthandler.enable(self._stacks)
        faulthandler.register(signal.SIGUSR1, self._stacks)
        return self

    def __exit__(self, *_: object) -> None:
        faulthandler.disable()
        faulthandler.unregister(signal.SIGUSR1)
        os.close(self._operations)
        os.close(self._stacks)
        self.last_example = self._read()[0]
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def ask_to_stop(self) -> None:
        """xdist carries nothing to a worker that is busy."""
        with suppress(OSError):
            (self.folder / "stop").touch()

    @property
    def is_asked_to_stop(self) -> bool:
        return (self.folder / "stop").exists()

    def write(self, entry: Trace | Op) -> None:
        """A trace begins a new example. A full disk costs the journal, and not the search."""
        with suppress(OSError):
            if isinstance(entry, Trace):
                os.ftruncate(self._operations, 0)
            os.write(self._operations, pickle.dumps(entry))

    def _read(self) -> tuple[Trace | None, str]:
        entries, stacks = [], ""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            stacks = (self.folder / "stacks").read_text(errors="replace")
            with (self.folder / "operations").open("rb") as file:
                while True:
                    entries.append(pickle.load(file))
        return (replace(entries[0], ops=tuple(entries[1:])) if entries else None), stacks
