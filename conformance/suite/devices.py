"""Let pytest-xdist workers share a GPU: small engines side by side, and large ones in turns."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from pathlib import Path

from conformance.drive.setup import Setup
from conformance.drive.topology import is_as_deployed
from conformance.process.supervisor.supervised import SupervisedEngine


@contextmanager
def device_turn(engine: SupervisedEngine, is_large: bool) -> Iterator[None]:
    """A large engine takes all of the memory. Processes with devices of their own never wait."""
    devices = sha256(os.environ.get("CUDA_VISIBLE_DEVICES", "").encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"vllm-conformance-{os.getuid()}-{devices}.lock")
    usual = fcntl.LOCK_EX if is_large else fcntl.LOCK_SH

    @contextmanager
    def starting(setup: Setup) -> Iterator[None]:
        # One with CUDA graphs measures the free memory, which nobody may change meanwhile.
        fcntl.flock(lock, fcntl.LOCK_EX if is_as_deployed(setup.settings) else usual)
        try:
            yield
        finally:
            fcntl.flock(lock, usual)

    with path.open("a") as lock:
        fcntl.flock(lock, usual)
        engine.around_start = starting
        try:
            yield
        finally:
            engine.around_start = nullcontext
            if is_large:
                engine.stop()
