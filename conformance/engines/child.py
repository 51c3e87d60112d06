"""Start the child process, call it, and notice when it hangs or dies."""

import os
import pickle
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import psutil

from conformance.engines import EngineError
from conformance.observation import Failed
from conformance.trace.errors import BadInput

_POLL_SECONDS = 0.25
_LOG_LIMIT = 8 << 20
_FRAME = re.compile(r'File "[^"]*/vllm/[^"]*", line \d+ in (\w+)')

_FORCED = {
    # Without these vLLM reports usage, and opens a socket outward to learn its own address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # The probes need the core in the child's own process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONHASHSEED": "0",
}
_DEFAULTS = {"OMP_NUM_THREADS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}


class ChildLost(Exception):
    def __init__(self, failure: Failed) -> None:
        self.failure = failure


class Child:
    def __init__(self, python: Path, isolated: bool) -> None:
        environment = {**_DEFAULTS, **os.environ, **_FORCED}
        if isolated:
            environment.pop("PYTHONPATH", None)
        self._scratch = tempfile.TemporaryDirectory(prefix="vllm-conformance-")
        # V0 dumps a failed step's input to a temporary file, and we make steps fail.
        environment["TMPDIR"] = self._scratch.name
        self._log = (Path(self._scratch.name) / "log").open("a+b")
        self._stacks = (Path(self._scratch.name) / "stacks").open("a+b")
        ours, theirs = socket.socketpair()
        with theirs:
            handed = (theirs.fileno(), self._stacks.fileno())
            self._process = subprocess.Popen(
                [python, "-P", Path(__file__).with_name("launch.py"), *map(str, handed)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=handed,
                env=environment,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)

    def call(self, method: str, *arguments: object, patience: float) -> Any:
        try:
            self._connection.send_bytes(pickle.dumps((method, arguments), protocol=5))
            self._await_reply(patience)
            reply = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise ChildLost(self._died()) from None
        if isinstance(reply, EngineError | BadInput):
            raise reply
        return reply

    def trim_log(self) -> None:
        if os.fstat(self._log.fileno()).st_size > _LOG_LIMIT:
            self._log.truncate(0)

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for resource in (self._connection, self._log, self._stacks):
            resource.close()
        self._scratch.cleanup()

    def _await_reply(self, patience: float) -> None:
        """Count time that the child computes or sleeps, but not time that it waits for a core."""
        waited, busy_before = 0.0, None
        while not self._poller.poll(_POLL_SECONDS * 1000):
            if self._process.poll() is not None:
                raise EOFError
            process = psutil.Process(self._process.pid)
            busy = sum(process.cpu_times()[:2])
            if process.status() != psutil.STATUS_RUNNING:
                waited += _POLL_SECONDS
            elif busy_before is not None:
                waited += min(busy - busy_before, _POLL_SECONDS)
            busy_before = busy
            if waited >= patience:
                raise ChildLost(self._hung(patience))

    def _hung(self, patience: float) -> Failed:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(_POLL_SECONDS)
        stacks = _tail(self._stacks)
        # A loop is caught in a different callee each time. Where it was entered is steady.
        frames = _FRAME.findall(stacks)
        where = frames[-1] if frames else "unknown"
        return Failed("hang", "hang", where, f"no answer in {patience:g} s", stacks)

    def _died(self) -> Failed:
        try:
            status = self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            status = -signal.SIGKILL
        how = (signal.strsignal(-status) or "signal") if status < 0 else f"exit status {status}"
        stacks = _tail(self._stacks)
        frames = _FRAME.findall(stacks)
        where = frames[0] if frames else "unknown"
        return Failed("exit", how, where, "the process ended", stacks or _tail(self._log, 4000))


def _tail(file: IO[bytes], size: int = 65536) -> str:
    file.seek(max(0, os.fstat(file.fileno()).st_size - size))
    return file.read().decode(errors="replace")
