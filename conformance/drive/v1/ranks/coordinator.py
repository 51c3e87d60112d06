"""vLLM's coordinator, in a thread that runs only while we wait for it, on sockets of ours.

The process that vLLM has started for it sees the ranks through their start, and then hears nothing.
"""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import zmq
from vllm.v1.engine import coordinator

from conformance.backends.patching import replace

_SOON = 1000  # milliseconds. With nothing new to publish, it waits for longer


class _Closed(BaseException):
    pass


class _Socket:
    def __init__(self) -> None:
        self.inbox: deque[bytes] = deque()
        self.sent: deque[Any] = deque()
        self.recv, self.send, self.send_multipart = self.inbox.popleft, *[self.sent.append] * 2


class Coordinator:
    def __init__(self, ranks: int, has_waves: bool) -> None:
        self._sockets = {name: _Socket() for name in ("front", "from ranks", "to ranks")}
        self._sockets["to ranks"].inbox.extend([b"\x01"] * ranks)  # each rank subscribes
        self._wakings: SimpleQueue[list[tuple[_Socket, int]] | None] = SimpleQueue()
        self._timeouts: SimpleQueue[int | Exception] = SimpleQueue()
        self.to_front = self._sockets["front"].sent
        self.to_ranks: list[deque[Sequence[bytes]]] = [deque() for _ in range(ranks)]
        poller = SimpleNamespace(register=lambda *_: None, poll=self._poll)
        replace(
            coordinator,
            make_zmq_socket=lambda path, **_: nullcontext(self._sockets[path]),
            zmq=SimpleNamespace(**vars(zmq) | {"Poller": lambda: poller, "Context": object}),
            time=SimpleNamespace(time=lambda: 0),
            set_process_title=lambda _: None,
        )
        own = coordinator.DPCoordinatorProc(ranks, enable_wave_coordination=has_waves)
        threading.Thread(target=self._serve, args=(own,), daemon=True).start()
        self._await_poll()
        for held in self.to_ranks:
            held.clear()  # it has told them that it is ready

    def receive(self, message: bytes, from_front: bool = False) -> None:
        (socket := self._sockets["front" if from_front else "from ranks"]).inbox.append(message)
        self._wakings.put([(socket, zmq.POLLIN)])
        self._await_poll()

    def time_out(self) -> None:
        """That is when it publishes the ranks' counts."""
        self._wakings.put([])
        self._await_poll()

    def close(self) -> None:
        self._wakings.put(None)

    def _serve(self, own: Any) -> None:
        with suppress(_Closed):
            try:
                own.process_input_socket(*self._sockets)
            except Exception as error:  # noqa: BLE001 - raised again in the thread that waits
                self._timeouts.put(error)

    def _poll(self, timeout: int) -> list[tuple[_Socket, int]]:
        self._timeouts.put(timeout)
        if (events := self._wakings.get()) is None:
            raise _Closed
        return events

    def _await_poll(self) -> None:
        if isinstance(timeout := self._timeouts.get(), Exception):
            raise timeout
        self.has_news = timeout < _SOON
        for held in self.to_ranks:
            held.extend(self._sockets["to ranks"].sent)
        self._sockets["to ranks"].sent.clear()
