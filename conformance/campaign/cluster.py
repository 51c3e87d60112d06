"""Start a process for each shard through execnet, read its status, and replace it if it is lost."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

import execnet

from conformance.campaign.messages import ShardStatus, ShardTask
from conformance.campaign.shards import Shard
from conformance.errors import EngineError

# A shard reports every second, even while it waits for its engine, but not while it installs.
SILENT_SECONDS = 180
_CONNECT_SECONDS = 600
_EXIT_SECONDS = 20.0
# pytest-xdist's working folder on a remote host, so that a `--tx` spec means the same to both.
_REMOTE_FOLDER = "pyexecnetcache"
_START = """
import os, pickle, sys
sys.path[:] = pickle.loads(channel.receive()) or [os.getcwd(), *sys.path]
from conformance.campaign.shard_process import serve
serve(channel)
"""

_Received = ShardStatus | EngineError | None  # None: the process or its connection has ended


class _Link:
    """The connection to a shard's process. It has a thread, so a slow host blocks no other."""

    def __init__(
        self, shard: Shard, specs: Sequence[str], inbox: "SimpleQueue[tuple[_Link, _Received]]"
    ) -> None:
        self.shard, self.silent_seconds = shard, 0
        self._specs, self._inbox = specs, inbox
        self._group = execnet.Group(execmodel="main_thread_only")
        self._channel: execnet.Channel | None = None
        threading.Thread(target=self._listen, args=(shard.next_task(),), daemon=True).start()

    def send(self, message: str) -> None:
        if self._channel:
            with suppress(OSError):
                self._channel.send(message)

    def close_channel(self) -> None:
        if self._channel:
            with suppress(OSError):
                self._channel.close()

    def close(self, timeout: float) -> None:
        self._group.terminate(timeout)

    def kill_unresponsive(self, pid: int) -> None:
        spec = execnet.XSpec(self.shard.spec)
        if spec.popen and not spec.via:
            with suppress(OSError):
                # SIGUSR1 makes it write its stacks to its crash log.
                os.kill(pid, signal.SIGUSR1)
                time.sleep(1)
                os.kill(pid, signal.SIGKILL)

    def _listen(self, task: ShardTask) -> None:
        failure, has_sent = None, False
        try:
            channel = self._start(task)
        except Exception as error:  # noqa: BLE001 - execnet passes on whatever the system raised
            failure = EngineError(f"it cannot be reached: {type(error).__name__}: {error}")
        else:
            try:
                for message in channel:
                    has_sent = True
                    self._inbox.put((self, pickle.loads(message)))
            except execnet.RemoteError as error:
                if not has_sent:
                    failure = EngineError(f"is vllm-conformance installed there?\n{error}")
            except Exception as error:  # noqa: BLE001 - unpickling can raise anything
                failure = EngineError(f"is the same vllm-conformance installed there? {error!r}")
        self._inbox.put((self, failure))

    def _start(self, task: ShardTask) -> execnet.Channel:
        gateway = self._gateway(execnet.XSpec(self.shard.spec))
        channel = gateway.remote_exec(_START)
        # If the process has already ended, it is reported as lost, not as unreachable.
        with suppress(OSError):
            is_here = gateway.spec.popen and not gateway.spec.via
            channel.send(pickle.dumps(sys.path if is_here else None))
            channel.send(pickle.dumps(task))
        self._channel = channel
        return channel

    def _gateway(self, spec: execnet.XSpec) -> execnet.Gateway:
        others = map(execnet.XSpec, self._specs)
        for proxy in (o for o in others if o.id and o.id in (spec.via, spec.installvia)):
            self._gateway(proxy)
        if not (spec.popen or spec.chdir):
            spec.chdir = _REMOTE_FOLDER
        return self._group.makegateway(spec)


class Cluster:
    def __init__(self, shards: Sequence[Shard], on_status: Callable[[Shard], None]) -> None:
        self._shards, self._on_status = shards, on_status
        self._inbox: SimpleQueue[tuple[_Link, _Received]] = SimpleQueue()
        self._links: list[_Link] = []

    def run(self) -> None:
        try:
            for shard in self._shards:
                self._connect(shard)
            next_second = time.monotonic() + 1
            while self._links:
                with suppress(Empty):
                    self._receive(*self._inbox.get(timeout=1))
                # Time spent suspended counts as one second, so it makes no shard look silent.
                if time.monotonic() >= next_second:
                    self._count_a_second()
                    next_second = time.monotonic() + 1
        finally:
            for link in self._links:
                link.close_channel()
            for link in self._links:
                link.close(_EXIT_SECONDS)

    def ask_to_stop(self) -> None:
        for link in self._links:
            link.send("stop")

    def _connect(self, shard: Shard) -> None:
        self._links.append(_Link(shard, [each.spec for each in self._shards], self._inbox))

    def _receive(self, link: _Link, received: _Received) -> None:
        shard = link.shard
        if link not in self._links:
            return
        if isinstance(received, ShardStatus):
            link.silent_seconds = 0
            shard.update(received)
            self._on_status(shard)
            return
        if received:
            shard.give_up(received)
        elif not shard.is_done:
            shard.lose_process("exit", link.silent_seconds)
        self._replace(link)

    def _count_a_second(self) -> None:
        for link in list(self._links):
            shard, status = link.shard, link.shard.status
            if status and status.activity == "starting":
                continue
            link.silent_seconds += 1
            if status and link.silent_seconds >= SILENT_SECONDS:
                link.kill_unresponsive(status.pid)
                if not shard.is_done:
                    shard.lose_process("hang", link.silent_seconds)
                self._replace(link)
            elif link.silent_seconds >= _CONNECT_SECONDS:
                shard.give_up(EngineError(f"it cannot be reached within {_CONNECT_SECONDS} s"))
                self._replace(link)

    def _replace(self, link: _Link) -> None:
        self._links.remove(link)
        link.close(timeout=2)
        if not link.shard.is_done:
            self._connect(link.shard)
