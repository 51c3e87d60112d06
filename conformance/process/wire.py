"""Messages between our processes. One crosses after every transition, so each is one system call.

Pickle takes longer over a named tuple than the checks take over its content. So an observation
travels as plain tuples, and without the pools that have not changed.
"""

import pickle
import socket
import struct
from itertools import repeat
from typing import Any, get_args

from conformance.observation.events import Event, Executed, Observation, Work
from conformance.observation.snapshot import Pool, Snapshot

SCRATCH_VARIABLE, TREE_VARIABLE = "VLLM_CONFORMANCE_SCRATCH", "VLLM_CONFORMANCE_TREE"
FAILED, CANNOT_TELL = 1, 3  # exit statuses of a script

_HEADER = 4
_KINDS: tuple[type[Any], ...] = get_args(Event)
_CODES = {kind: code for code, kind in enumerate(_KINDS)}
_new: Any = tuple.__new__


class Wire:
    """One side asks and the other answers, so no read ever holds parts of two messages."""

    def __init__(self, connection: socket.socket, poll_seconds: float | None = None) -> None:
        self.socket = connection
        if poll_seconds:
            timeout = struct.pack("ll", 0, int(poll_seconds * 1e6))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, protocol=5)
        self.socket.sendall(len(data).to_bytes(_HEADER) + data)

    def receive(self) -> Any:
        """Raises BlockingIOError once `poll_seconds` have passed, and may then be called again."""
        received = self._received
        while len(received) < _HEADER + int.from_bytes(received[:_HEADER]):
            if not (chunk := self.socket.recv(1 << 16)):
                raise EOFError
            received += chunk
        self._received = bytearray()
        return pickle.loads(received[_HEADER:])


def packed(seen: Observation, before: Snapshot) -> tuple[Any, ...]:
    events = [
        (_CODES[Executed], (event.finished, tuple(map(tuple, event.work)), *event[2:]))
        if type(event) is Executed
        else (_CODES[type(event)], tuple(event))
        for event in seen.events
    ]
    if (now := seen.snapshot) is None:
        return events, None, ()
    # V0 shows its swap space only once that has been used.
    same = before.pools if len(before.pools) == len(now.pools) else repeat(None)
    pools = [
        None if pool == was else tuple(pool) for pool, was in zip(now.pools, same, strict=False)
    ]
    return events, pools, now[1:]


def unpacked(message: tuple[Any, ...], before: Snapshot) -> Observation:
    flat, changed, rest = message
    events = []
    for code, fields in flat:
        kind = _KINDS[code]
        if kind is Executed:
            fields = (fields[0], tuple([_new(Work, work) for work in fields[1]]), *fields[2:])
        events.append(_new(kind, fields))
    if changed is None:
        return Observation(tuple(events), None)
    pools = [
        before.pools[index] if pool is None else _new(Pool, pool)
        for index, pool in enumerate(changed)
    ]
    return Observation(tuple(events), _new(Snapshot, (tuple(pools), *rest)))
