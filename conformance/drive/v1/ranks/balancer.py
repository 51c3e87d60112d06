"""The front end's side: what its balancer believes, and the socket on which it hears more."""

import asyncio
from collections import Counter
from copy import deepcopy
from typing import Any

import zmq

_ADDRESS = "inproc://counts-of-ranks"


class Balancer:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._socket = zmq.Context.shadow(client.ctx.underlying).socket(zmq.XPUB)
        self._socket.bind(_ADDRESS)
        client.stats_update_address = _ADDRESS
        kinds = (bool, int, list, set, dict, Counter)
        # The task that reads outputs holds on to this table itself.
        own = {name: v for name, v in vars(client).items() if v is not client.utility_results}
        self._at_first = deepcopy({name: v for name, v in own.items() if type(v) in kinds})

    async def connect(self) -> None:
        self._client._ensure_stats_update_task()
        while not self._socket.poll(0):
            await asyncio.sleep(0)
        self._socket.recv()  # its subscription

    def has_message(self) -> bool:
        """For the coordinator."""
        return bool(self._socket.poll(0))

    def message(self) -> bytes:
        return bytes(self._socket.recv())

    async def hear(self, message: bytes) -> None:
        self._socket.send(message)
        while self._client.resources.stats_update_socket.get(zmq.EVENTS) & zmq.POLLIN:
            await asyncio.sleep(0)

    def forget(self) -> None:
        vars(self._client).update(deepcopy(self._at_first))
        while self.has_message():
            self.message()

    def close(self) -> None:
        self._socket.close(linger=0)

    @property
    def loads(self) -> tuple[int, ...]:
        """For each rank, what the coordinator has told of and what this client has sent."""
        client = self._client
        told = zip(client.lb_engines, client.core_engines, strict=True)
        return tuple(
            abs(waiting) + abs(running) + abs(client.engine_inflight[engine])
            for (waiting, running, *_), engine in told
        )
