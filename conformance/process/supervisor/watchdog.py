"""Watch an engine's processes while an answer is overdue, and tell a hang from a slow machine."""

import os
from contextlib import suppress
from typing import Literal

import psutil

POLL_SECONDS = 0.25
# The machine is about to run out, and this one call has taken enough to be the reason.
_LEAST_FREE_SHARE, _GREEDY_BYTES = 0.05, 512 << 20


def family(pid: int) -> list[psutil.Process]:
    """A live process and what it has started, but for Python's own helper. Else nothing."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        if root.status() != psutil.STATUS_ZOMBIE:
            return [root, *(p for p in root.children(recursive=True) if _group_of(p) == pid)]
    return []


def _group_of(process: psutil.Process) -> int | None:
    with suppress(ProcessLookupError):
        return os.getpgid(process.pid)
    return None


class Watchdog:
    def __init__(self, pid: int, patience: float) -> None:
        self._pid, self._patience = pid, patience
        self._waited = 0.0
        self._busy: dict[int, float] = {}
        self._memory_at_first: int | None = None

    def verdict(self) -> Literal["hang", "exit", "memory"] | None:
        """After each poll. Time spent computing or asleep counts, and waiting for a core not."""
        processes = family(self._pid)
        if not processes:
            return "exit"
        gains, memory = [], 0
        for process in processes:
            with suppress(psutil.NoSuchProcess), process.oneshot():
                busy = sum(process.cpu_times()[:2])
                if process.status() == psutil.STATUS_RUNNING:
                    gains.append(busy - self._busy.get(process.pid, busy))
                self._busy[process.pid] = busy
                memory += process.memory_info().rss
        self._waited += min(POLL_SECONDS, max(gains, default=POLL_SECONDS))
        self._memory_at_first = self._memory_at_first or memory
        if memory - self._memory_at_first > _GREEDY_BYTES and _is_memory_short():
            return "memory"
        return "hang" if self._waited >= self._patience else None


def _is_memory_short() -> bool:
    machine = psutil.virtual_memory()
    return machine.available < _LEAST_FREE_SHARE * machine.total
