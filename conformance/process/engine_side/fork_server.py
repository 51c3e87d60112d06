"""The fork server: it imports vLLM once, and forks an engine server whenever one is needed.

It never runs an engine itself, so it cannot hang in one. That lets it end the engine's processes
and remove their files however the supervisor has ended.
"""

import ctypes
import faulthandler
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NoReturn

from conformance.process.engine_side.engine_server import EngineServer, answer
from conformance.process.log import Writer
from conformance.process.wire import SCRATCH_VARIABLE, Wire

_REAPING_SECONDS = 8.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


class _ForkServer:
    def __init__(self, wire: Wire, log: int) -> None:
        self._wire, self._server = wire, EngineServer()
        self._server.log = Writer(log).append
        self._pid: int | None = None

    def preload(self, backend: str) -> None:
        self._server.load(backend)

    def preload_more(self) -> None:
        self._server.prepare_for_many()

    def fork(self) -> int:
        self._wire.send("send the engine server's socket")
        (connection,) = socket.recv_fds(self._wire.socket, 1, 1)[1]
        with socket.socket(fileno=connection) as theirs:
            theirs.set_inheritable(False)
            if (pid := os.fork()) == 0:
                self._become_server(Wire(theirs))
        self._pid = pid
        return pid

    def end_server(self) -> int | None:
        """Its exit status, once it and all that it started have gone."""
        pid, self._pid = self._pid, None
        if pid is None:
            return None
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        deadline = time.monotonic() + _REAPING_SECONDS
        with suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.002)
        for path in Path(os.environ[SCRATCH_VARIABLE]).iterdir():
            if path.name not in ("log", "output", "stacks") and not path.is_dir():
                path.unlink(missing_ok=True)
        return status

    def leave(self, *_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            self.end_server()
            shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
        finally:
            os._exit(0)

    def _become_server(self, wire: Wire) -> NoReturn:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            die_with_parent = partial(_prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
            die_with_parent()
            os.register_at_fork(after_in_child=die_with_parent)
            # Outside the engine's group it outlives a kill, and removes the engine's shared memory.
            resource_tracker.ensure_running()
            os.setpgid(0, 0)
            self._wire.socket.close()
            # Short of memory, the kernel should take the engine, and leave us to report that.
            with suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
            self._server.wire = wire
            answer(wire, self._server)
        except SystemExit as leaving:
            os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        except BaseException:  # noqa: BLE001 - an engine server must never return into the fork server's code
            traceback.print_exc()
        os._exit(1)


def serve(connection: int, stacks: int, log: int) -> None:
    for descriptor in (connection, log):
        os.set_inheritable(descriptor, False)
    wire = Wire(socket.socket(fileno=connection))
    fork_server = _ForkServer(wire, log)
    signal.signal(signal.SIGTERM, fork_server.leave)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    if hang_up.poll(0):
        # The supervisor went before we had asked to be told.
        fork_server.leave()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    answer(wire, fork_server)
    fork_server.leave()
