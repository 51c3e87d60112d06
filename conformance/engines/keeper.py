"""The child process: it imports vLLM once, and forks a host for the engine whenever one is lost.

It never runs an engine itself, so it cannot hang in one. That lets it end the host's processes and
remove their files however the supervisor has ended.
"""

import ctypes
import faulthandler
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from conformance.engines.host import Host, answer
from conformance.engines.wire import Wire

SCRATCH_VARIABLE = "VLLM_CONFORMANCE_SCRATCH"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


class _Keeper:
    def __init__(self, wire: Wire) -> None:
        self._wire, self._host = wire, Host()
        self._pid: int | None = None

    def preload(self, backend: str) -> None:
        self._host.load(backend)

    def fork(self) -> int:
        self._wire.send("send the host's socket")
        (connection,) = socket.recv_fds(self._wire.socket, 1, 1)[1]
        with socket.socket(fileno=connection) as theirs:
            theirs.set_inheritable(False)
            if (pid := os.fork()) == 0:
                self._become_host(Wire(theirs))
        os.setpgid(pid, pid)
        self._pid = pid
        return pid

    def end_host(self) -> int | None:
        """Its exit status, once it and all that it started have gone."""
        pid, self._pid = self._pid, None
        if pid is None:
            return None
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-pid, 0)
        return status

    def leave(self, *_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            self.end_host()
            shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
        finally:
            os._exit(0)

    def _become_host(self, wire: Wire) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            self._wire.socket.close()
            # Short of memory, the kernel should take the engine, and leave us to report that.
            with suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
            answer(wire, self._host)
        except SystemExit as leaving:
            os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        except BaseException:  # noqa: BLE001 - a host must never return into the keeper's code
            traceback.print_exc()
        os._exit(1)


def serve(connection: int, stacks: int) -> None:
    os.set_inheritable(connection, False)
    wire = Wire(socket.socket(fileno=connection))
    keeper = _Keeper(wire)
    signal.signal(signal.SIGTERM, keeper.leave)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    if hang_up.poll(0):
        # The supervisor went before we had asked to be told.
        keeper.leave()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    answer(wire, keeper)
    keeper.leave()
