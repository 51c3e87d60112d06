"""Replace files atomically, so that a kill or a full disk leaves the old one intact."""

import os
from contextlib import suppress
from pathlib import Path

_PARTIAL = ".vllm-conformance-part"


def write(path: Path, text: str, is_durable: bool = True) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(folder: Path) -> None:
    for partial in folder.glob(f".*{_PARTIAL}"):
        with suppress(OSError):
            partial.unlink()
