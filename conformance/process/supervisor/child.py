"""Start the fork server, call the engine server that it forks, and say how that one was lost."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

import psutil

from conformance.errors import BadInput, EngineError
from conformance.observation.events import Failed
from conformance.probes import failures
from conformance.process.log import Reader
from conformance.process.supervisor.environment import for_vllm
from conformance.process.supervisor.watchdog import POLL_SECONDS, Watchdog, family
from conformance.process.wire import AHEAD, SCRATCH_VARIABLE, Question, Wire
from conformance.watch import FOLDER_VARIABLE

_LAUNCH = Path(__file__).parents[1] / "engine_side" / "launch.py"
_OUTPUT_LIMIT = 8 << 20
_FRAME = re.compile(r'File "[^"]*/vllm/[^"]*", line \d+ in (\w+)')
_FORK_SERVER_SECONDS = 3600.0


class ChildLost(Exception):
    def __init__(self, failure: Failed) -> None:
        self.failure = failure


class Listener(Protocol):
    """Follows a call that may make many transitions."""

    patience: float  # for what the engine was last known to be doing

    def catch_up(self) -> bool:
        """Whether the call has come any further."""

    def answer(self, about: Any) -> object: ...


class Child:
    def __init__(
        self,
        python: Path,
        isolated: bool,
        variables: dict[str, str],
        pulse: Callable[[], None],
        log: Path | None,
    ) -> None:
        # Our own engines are checked by the run that drives them, and never watched.
        environment = for_vllm(os.environ) | {FOLDER_VARIABLE: ""} | variables
        if isolated:
            environment.pop("PYTHONPATH", None)
        self._pulse = pulse
        # vLLM's sockets go here, and a socket's path has room for about a hundred bytes.
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= 40 else "/tmp"
        self._scratch = tempfile.TemporaryDirectory(prefix="vllm-conformance-", dir=parent)
        environment["VLLM_RPC_BASE_PATH"] = self._scratch.name
        # V0 dumps a failed step's input to a temporary file, and we make steps fail.
        environment["TMPDIR"] = environment[SCRATCH_VARIABLE] = self._scratch.name
        self._output = (Path(self._scratch.name) / "output").open("a+b")
        self._stacks = (Path(self._scratch.name) / "stacks").open("a+b")
        self.log = Reader(log or Path(self._scratch.name) / "log")
        ours, theirs = socket.socketpair()
        with theirs:
            handed = (theirs.fileno(), self._stacks.fileno(), self.log.descriptor)
            self._process = subprocess.Popen(
                [python, "-P", _LAUNCH, *map(str, handed)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=handed,
                env=environment,
                process_group=0,
            )
        self._fork_server = Wire(ours, POLL_SECONDS)
        self._server: Wire | None = None
        self.server_pid = 0

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def preload(self, backend: str) -> None:
        """Import vLLM before the fork, so that a lost engine server is replaced at once."""
        self._ask_fork_server("preload", backend)

    def preload_more(self) -> None:
        """What only some engines import, for when many more servers are to come."""
        self._ask_fork_server("preload_more")

    def new_server(self) -> None:
        self.end_server()
        self._stacks.truncate(0)
        ours, theirs = socket.socketpair()
        with theirs:
            self._server = Wire(ours, POLL_SECONDS)
            self._ask_fork_server("fork")
            socket.send_fds(self._fork_server.socket, [b"."], [theirs.fileno()])
            self.server_pid = self._reply(
                self._fork_server, self._process.pid, _FORK_SERVER_SECONDS
            )

    def call(
        self, method: str, *arguments: object, patience: float, listener: Listener | None = None
    ) -> Any:
        assert self._server, "there is no engine server"
        message: object = (method, arguments)
        while True:
            self._pulse()
            # A process that has gone is noticed by the silence that follows.
            with suppress(ConnectionError):
                self._server.send(message)
            reply = self._reply(self._server, self.server_pid, patience, listener)
            if not (listener and isinstance(reply, Question)):
                return reply
            message = listener.answer(reply.about)

    def send_ahead(self, *arguments: object) -> None:
        assert self._server, "there is no engine server"
        with suppress(ConnectionError):
            self._server.send((AHEAD, arguments))

    def end_server(self) -> int:
        server, pid, self._server, self.server_pid = self._server, self.server_pid, None, 0
        if server is None:
            return self._process.wait() if not self.is_alive else 0
        try:
            return int(self._ask_fork_server("end_server") or 0)
        except ChildLost:
            # With the fork server went the engine server, but not what that had started.
            if pid:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            return self._process.wait()
        finally:
            server.socket.close()

    def trim_output(self) -> None:
        if os.fstat(self._output.fileno()).st_size > _OUTPUT_LIMIT:
            self._output.truncate(0)

    def stop(self) -> None:
        """An interrupt may have come in the middle of a call, so nothing more is asked."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._server:
            self._server.socket.close()
        for resource in (self._fork_server.socket, self._output, self._stacks, self.log):
            resource.close()
        self._scratch.cleanup()

    def _ask_fork_server(self, method: str, *arguments: object) -> Any:
        with suppress(ConnectionError):
            self._fork_server.send((method, arguments))
        return self._reply(self._fork_server, self._process.pid, _FORK_SERVER_SECONDS)

    def _reply(
        self, wire: Wire, pid: int, patience: float, listener: Listener | None = None
    ) -> Any:
        watchdog = None
        while True:
            try:
                reply = wire.receive()
                break
            except (EOFError, ConnectionError):
                raise ChildLost(self._died(wire)) from None
            except BlockingIOError:
                self._pulse()
            if listener and listener.catch_up():
                watchdog, patience = None, listener.patience
            watchdog = watchdog or Watchdog(pid, patience)
            match watchdog.verdict():
                case "exit":
                    raise ChildLost(self._died(wire))
                case "hang":
                    raise ChildLost(self._stuck(pid, "hang", f"no answer in {patience:g} s"))
                case "memory":
                    raise ChildLost(self._stuck(pid, "memory", "the machine had next to none left"))
        if isinstance(reply, Exception):
            assert isinstance(reply, EngineError | BadInput)
            raise reply
        return reply

    def _stuck(self, pid: int, how: Any, message: str) -> Failed:
        processes = family(pid)
        for process in processes:
            self._stacks.write(f"\nProcess {process.pid}:\n".encode())
            self._stacks.flush()
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
                # A stopped process answers no signal until it is continued.
                process.resume()
            time.sleep(POLL_SECONDS)
        stacks = _tail(self._stacks)
        # A loop is caught in a different callee each time. Where it was entered is steady.
        frames = _FRAME.findall(stacks)
        where = "one of its processes" if processes[1:] else frames[-1] if frames else "unknown"
        return Failed(how, how, where, message, stacks)

    def _died(self, wire: Wire) -> Failed:
        if wire is self._fork_server:
            self._process.kill()
            status = self._process.wait()
        else:
            status = self.end_server()
        stacks = _tail(self._stacks)
        frames = _FRAME.findall(stacks)
        where = frames[0] if frames else "unknown"
        detail = stacks or _tail(self._output, 4000)
        return failures.exited(status, where, detail)


def _tail(file: IO[bytes], size: int = 65536) -> str:
    file.seek(max(0, os.fstat(file.fileno()).st_size - size))
    return file.read().decode(errors="replace")
