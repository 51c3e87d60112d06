"""Acquire a file lock, and tell the user if another process makes us wait."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout


def acquired(
    path: Path, held_by: str, say: Callable[[str], None]
) -> AbstractContextManager[object]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for {held_by}")
        return lock.acquire()
