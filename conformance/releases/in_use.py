"""Track which environments are in use, by a shared lock that each user holds until it exits."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil


def _open_lock(folder: Path) -> int:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return os.open(folder.with_name(f".{folder.name}.used"), os.O_RDONLY | os.O_CREAT, 0o644)


@cache
def claim(folder: Path) -> None:
    # A read-only cache is still usable.
    with suppress(OSError):
        fcntl.flock(_open_lock(folder), fcntl.LOCK_SH)


@contextmanager
def locked_if_unused(folder: Path) -> Iterator[bool]:
    """Yields whether the environment is unused. If so, nobody can claim it inside the block."""
    lock = _open_lock(folder)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield not _is_run_directly(folder)
    finally:
        os.close(lock)


def _is_run_directly(folder: Path) -> bool:
    """Whether a process runs the environment's Python directly, which takes no lock."""
    inside = folder.resolve()
    for process in psutil.process_iter(["cmdline", "cwd"]):
        if command := process.info["cmdline"]:
            place = Path(process.info["cwd"] or "/", command[0]).parent
            if Path(os.path.realpath(place)).is_relative_to(inside):
                return True
    return False
