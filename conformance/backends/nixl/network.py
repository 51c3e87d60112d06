"""All that lies between a prefill and a decode engine: messages, copies, handshakes and the clock.

Nothing here happens by itself. A copy's bytes move when the trace ends it, which is the last moment
that a real transport could choose. Messages keep their order, as they do between two real agents.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import zmq

from conformance.backends.nixl import threads

_START = 1000.0  # vLLM takes a time of 0 for none


class Piece(NamedTuple):
    """One block's bytes in one region of a cache."""

    address: int
    size: int
    block: int
    blocks: int  # of that region


@dataclass(eq=False)
class Copy:
    pieces: list[tuple[Piece, Piece]]  # source and target
    peer: str
    message: bytes  # for the peer, once it has succeeded
    state: str = "PROC"

    @property
    def client_id(self) -> str:
        """The message is one engine's name for the request, and a count."""
        return self.message.decode().rpartition(":")[0].rpartition("-")[0]


class Network:
    def __init__(self) -> None:
        self.listeners: dict[str, _Listener] = {}
        self.clear()

    def clear(self) -> None:
        self.now = _START
        self.is_delaying = self.is_losing = False
        self.inboxes: defaultdict[str, list[bytes]] = defaultdict(list)
        self.copies: list[Copy] = []
        self.begun: list[Copy] = []  # since the harness last looked
        self.handshakes: deque[Callable[[], None]] = deque()
        self._delayed: list[tuple[str, bytes]] = []

    def send(self, agent: str, message: bytes) -> None:
        if self.is_delaying:
            self._delayed.append((agent, message))
        else:
            self.inboxes[agent].append(message)

    def deliver(self, are_lost: bool) -> None:
        delayed, self._delayed, self.is_delaying = self._delayed, [], False
        for agent, message in () if are_lost else delayed:
            self.send(agent, message)
        self.is_losing = are_lost
        self._shake_hands()
        self.is_losing = False

    def end_copies(self, client_id: str, fail: bool) -> list[Copy]:
        ended = [copy for copy in self.copies if copy.client_id == client_id]
        for copy in ended:
            self.copies.remove(copy)
            copy.state = "ERR" if fail else "DONE"
            for source, target in copy.pieces:
                if fail:
                    ctypes.memset(target.address, 0, target.size)
                else:
                    ctypes.memmove(target.address, source.address, target.size)
            if not fail:
                self.send(copy.peer, copy.message)
        return ended

    def catch_up(self) -> None:
        """Let the background do all that it can."""
        self._go_on()
        threads.give_turns(to_pollers=True)
        self._go_on()

    def _go_on(self) -> None:
        while threads.give_turns() or self._shake_hands():
            pass

    def _shake_hands(self) -> bool:
        had_any = bool(self.handshakes) and not self.is_delaying
        while had_any and self.handshakes:
            self.handshakes.popleft()()
        return had_any


NETWORK = Network()


class Handshakes:
    """In place of the pool of one thread on which a worker shakes hands."""

    def __init__(self, **_: object) -> None:
        """It has no thread to name."""

    def submit(self, work: Callable[..., object], *arguments: object) -> Future[Any]:
        future: Future[Any] = Future()
        NETWORK.handshakes.append(partial(_settle, future, partial(work, *arguments)))
        return future

    def shutdown(self, wait: bool = True) -> None:
        """Clearing the network drops what is left."""


def _settle(future: Future[Any], work: Callable[[], object]) -> None:
    try:
        result = work()
    except Exception as error:  # noqa: BLE001 - vLLM reads it from the future
        future.set_exception(error)
    else:
        future.set_result(result)


class _Socket:
    def __init__(self) -> None:
        self.inbox: deque[list[Any]] = deque()

    def setsockopt(self, option: int, value: int) -> None:
        """A wait for an answer ends as soon as none can come."""

    def recv_multipart(self) -> list[Any]:
        if not threads.wait_for(self.inbox.__len__):
            raise zmq.Again
        return self.inbox.popleft()


class _Listener(_Socket):
    def send_multipart(self, parts: tuple[Any, ...]) -> None:
        caller, _, *answer = parts
        caller.inbox.append(answer)


class _Caller(_Socket):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address

    def send(self, question: bytes) -> None:
        if (listener := NETWORK.listeners.get(self._address)) and not NETWORK.is_losing:
            listener.inbox.append([self, b"", question])


@contextmanager
def side_channel(kind: int, address: str) -> Iterator[_Socket]:
    """No real socket is opened."""
    if kind == zmq.ROUTER:
        NETWORK.listeners[address] = _Listener()
    yield NETWORK.listeners[address] if kind == zmq.ROUTER else _Caller(address)
