"""A file in which the engine server says what it is about to do, and what it has found.

It outlives a crash, so the supervisor need not hear of each transition as it happens. That it grows
also shows the watchdog that a long call is no hang. It holds where its entries end, and then those
entries. The writer maps it, as a system call for each would cost a tenth of vLLM's step.
"""

import io
import mmap
import os
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_END = struct.Struct("Q")
_GROWTH = 1 << 16
# Most entries are small numbers. Each is one byte, which is less than the first of any pickle.
_PICKLE = pickle.PROTO[0]


class Writer:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._size = descriptor, 0
        self._map_up_to(_END.size)

    def append(self, entry: object) -> None:
        start = self._end[0]
        if type(entry) is int and 0 <= entry < _PICKLE and start < self._size:
            self._memory[start], self._end[0] = entry, start + 1
            return
        data = pickle.dumps(entry, 5)
        if (end := start + len(data)) > self._size:
            self._map_up_to(end)
        self._memory[start:end] = data
        self._end[0] = end

    def _map_up_to(self, end: int) -> None:
        self._size = end + _GROWTH
        # On a full disk this raises, where a write to a hole in the file would kill the process.
        os.posix_fallocate(self._descriptor, 0, self._size)
        self._memory = mmap.mmap(self._descriptor, self._size)
        self._end = memoryview(self._memory)[: _END.size].cast("Q")


class Reader:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._offset = _END.size

    def begin_anew(self, first: object) -> None:
        """Only while nothing else writes. `first` is for a later reader of the whole file."""
        data = pickle.dumps(first, 5)
        self._offset = _END.size + len(data)
        os.pwrite(self.descriptor, _END.pack(self._offset) + data, 0)

    def new_entries(self) -> Iterator[Any]:
        header = os.pread(self.descriptor, _END.size, 0).ljust(_END.size, b"\0")
        start, (end,) = self._offset, _END.unpack(header)
        data = os.pread(self.descriptor, max(0, end - start), start)
        pickles = io.BytesIO(data)
        while self._offset < end:
            if (entry := data[self._offset - start]) < _PICKLE:
                self._offset += 1
            else:
                pickles.seek(self._offset - start)
                entry = pickle.load(pickles)
                self._offset = start + pickles.tell()
            yield entry

    def close(self) -> None:
        os.close(self.descriptor)
