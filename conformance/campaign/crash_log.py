"""A shard process's operations and stacks, kept on disk so that its replacement can report them."""

import faulthandler
import os
import shutil
import signal
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Self

from conformance.process.log import Reader
from conformance.process.wire import Doing
from conformance.run.record import Record
from conformance.trace.model import Trace


class CrashLog:
    def __init__(self, name: str) -> None:
        self.folder = Path(tempfile.gettempdir(), f"vllm-conformance-{name}")
        self.log = self.folder / "log"  # the engine server writes it
        self.last_example: Trace | None = None

    def __enter__(self) -> Self:
        self.previous_crash = self._read() if self.folder.exists() else None
        self.folder.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        self.log.unlink(missing_ok=True)
        self._stacks = os.open(self.folder / "stacks", flags)
        faulthandler.enable(self._stacks)
        faulthandler.register(signal.SIGUSR1, self._stacks)
        return self

    def __exit__(self, *_: object) -> None:
        faulthandler.disable()
        faulthandler.unregister(signal.SIGUSR1)
        os.close(self._stacks)
        self.last_example = self._read()[0]
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self) -> tuple[Trace | None, str]:
        """The trace that was running, and the stacks that faulthandler wrote."""
        try:
            stacks = (self.folder / "stacks").read_text(errors="replace")
            with closing(Reader(self.log)) as log:
                entries = list(log.new_entries())
        except OSError:
            return None, ""
        if not entries:
            return None, stacks
        (model, front, settings), record = entries[0], Record()
        for entry in entries[1:]:
            if not isinstance(entry, Doing):
                record.take(entry)
        return Trace(tuple(record.ops), settings, model, front), stacks
