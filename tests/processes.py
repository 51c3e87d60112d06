"""Run the command in the background, and see what it leaves behind."""

import os
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress

import psutil

from tests.harness import COMMAND

_MARK = "VLLM_CONFORMANCE_TEST_RUN"


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return value


class Running:
    def __init__(self, arguments, log, environment):
        self._mark, self._log = uuid.uuid4().hex, log
        self._known = set()
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                env={**os.environ, **environment, _MARK: self._mark},
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
                # A shell's background job, as the tests may be, passes on that it ignores Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self._log.read_text()

    def said(self, text):
        assert self.process.poll() is None or text in self.output, self.output
        return text in self.output

    def members(self):
        """Its live processes, orphans included. vLLM overwrites a process's environment."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    self._known.update((process, *process.children(recursive=True)))
        alive = []
        for process in self._known:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def shards(self):
        return psutil.Process(self.process.pid).children()

    def engine_servers(self):
        fork_servers = (child for shard in self.shards() for child in shard.children())
        return [child for fork_server in fork_servers for child in fork_server.children()]


@contextmanager
def running(*arguments, log, **environment):
    command = Running(arguments, log, environment)
    try:
        yield command
    finally:
        command.members()
        command.process.kill()
        with suppress(AssertionError):
            wait_for(lambda: not command.members(), seconds=20)
        for process in command.members():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        command.process.wait()
