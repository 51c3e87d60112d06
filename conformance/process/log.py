"""A file in which the engine server says what it is about to do, and what it has found.

It outlives a crash, so the supervisor need not hear of each transition as it happens. That it grows
also shows the watchdog that a long call is no hang.
"""

import io
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND


def append(descriptor: int, entry: object) -> None:
    os.write(descriptor, pickle.dumps(entry, protocol=5))


class Reader:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, FLAGS, 0o600)
        self._offset = 0

    def begin_anew(self, first: object) -> None:
        """Only while nothing else writes. `first` is for a later reader of the whole file."""
        os.ftruncate(self.descriptor, 0)
        append(self.descriptor, first)
        self._offset = os.fstat(self.descriptor).st_size

    def new_entries(self) -> Iterator[Any]:
        length = os.fstat(self.descriptor).st_size - self._offset
        data, start = io.BytesIO(os.pread(self.descriptor, length, self._offset)), self._offset
        while self._offset < start + length:
            try:
                entry = pickle.load(data)
            except (EOFError, pickle.UnpicklingError):
                # It is still being written, or its writer died.
                return
            self._offset = start + data.tell()
            yield entry

    def close(self) -> None:
        os.close(self.descriptor)
