"""Let pytest-xdist workers share a GPU in turns, since a large engine takes all of its memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from conformance.process.supervisor.supervised import SupervisedEngine


@contextmanager
def device_turn(engine: SupervisedEngine) -> Iterator[None]:
    """Processes that see the same devices take turns. Those given their own run side by side."""
    devices = sha256(os.environ.get("CUDA_VISIBLE_DEVICES", "").encode()).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"vllm-conformance-{os.getuid()}-{devices}.lock")):
        try:
            yield
        finally:
            engine.stop()
