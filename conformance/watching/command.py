"""Run the user's command so that its vLLM finds us, and pass signals on to it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

import conformance
from conformance.errors import BadInput, shown
from conformance.probes.names import RENAMES_VARIABLE, VERSION_VARIABLE
from conformance.process.supervisor.environment import PRIVATE
from conformance.process.supervisor.supervised import Target
from conformance.process.wire import BACKEND_VARIABLE, TREE_VARIABLE

_PLUGIN = "vllm_conformance_watch"
_ENTRY_POINTS = f"""\
[vllm.general_plugins]
{_PLUGIN} = conformance.watch.plugin:register
[pytest11]
{_PLUGIN} = conformance.watch.plugin
"""
_AT_START = "from conformance.process.engine_side.in_command import prepare\n\nprepare(__file__)\n"
_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def environment_for(target: Target, scratch: Path) -> dict[str, str]:
    """Only our own package goes on the path, so that none of the command's is moved."""
    (scratch / "conformance").symlink_to(Path(conformance.__file__).parent)
    (distribution := scratch / f"{_PLUGIN}-0.dist-info").mkdir()
    (distribution / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(_ENTRY_POINTS)
    variables = dict(os.environ)

    def put_first(name: str, folder: Path) -> None:
        variables[name] = os.pathsep.join(filter(None, (str(folder), variables.get(name))))

    put_first("PYTHONPATH", scratch)
    if "VLLM_PLUGINS" in variables:
        variables["VLLM_PLUGINS"] += f",{_PLUGIN}"
    variables[RENAMES_VARIABLE] = json.dumps(target.renames)
    if target.python:
        put_first("PATH", target.python.parent)
    if target.tree:
        variables |= {TREE_VARIABLE: str(target.tree), VERSION_VARIABLE: target.tree_version or ""}
    if has_stand_ins := target.backend in ("sim", "cpu"):
        # A process that vLLM spawns would import all again.
        variables = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1"} | variables
        variables |= PRIVATE | {BACKEND_VARIABLE: target.backend}
    if has_stand_ins or target.tree:
        (scratch / "sitecustomize.py").write_text(_AT_START)
    return variables


class Command:
    def __init__(self, words: Sequence[str], variables: dict[str, str], is_quiet: bool) -> None:
        """With `is_quiet`, what it prints goes to standard error."""
        if not shutil.which(words[0], path=variables.get("PATH")):
            raise BadInput(f"{shown(words[0])} is no command that can be run")
        self.signalled_at: float | None = None
        self._pending: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None
        # One that is ignored, as under nohup, stays so for the command too.
        heeded = (each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN)
        self._handlers = {each: signal.signal(each, self._pass_on) for each in heeded}
        self._process = subprocess.Popen(
            words, env=variables, stdout=sys.stderr if is_quiet else None, close_fds=False
        )
        for number in self._pending:
            self._process.send_signal(number)

    def _pass_on(self, number: int, _: object) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.signalled_at = self.signalled_at or time.time()
        if not self._process:
            self._pending.append(number)
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            self._process.send_signal(number)

    @property
    def status(self) -> int | None:
        """As a shell gives it, once it has ended. From then on, a signal is for us."""
        assert self._process
        if (code := self._process.poll()) is None:
            return None
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        return code if code >= 0 else 128 - code

    @property
    def has_failed(self) -> bool:
        return bool(self.status) and not self.signalled_at

    def wait(self) -> None:
        assert self._process
        self._process.wait()


class Beside:
    """A process that has started us, and whose end we cannot know more of."""

    signalled_at, has_failed = None, False

    def __init__(self, pid: int) -> None:
        self._pid = pid

    @property
    def status(self) -> int | None:
        return None if is_alive(self._pid) else 0

    def wait(self) -> None:
        """Nobody waits for us."""


def is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def _is_in_foreground() -> bool:
    """A terminal sends its keys' signals to the command too, and a second would force vLLM out."""
    with suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
