"""What passes between the supervisor and the processes that run vLLM."""

import pickle
import socket
import struct
from typing import Any, NamedTuple

BACKEND_VARIABLE = "VLLM_CONFORMANCE_BACKEND"  # for a script that brings its own harness
SCRATCH_VARIABLE, TREE_VARIABLE = "VLLM_CONFORMANCE_SCRATCH", "VLLM_CONFORMANCE_TREE"
FAILED, CANNOT_TELL = 1, 3  # exit statuses of a script

AHEAD = "visit_ahead"  # the one call that has no answer
_HEADER = 4


class Question(NamedTuple):
    """From the engine server, in the middle of a call. The call goes on once it is answered."""

    about: object


class Doing(NamedTuple):
    """In the log: the engine has been called for something other than a transition."""

    what: str


class HarnessFault(Exception):
    """Our own code failed beside the engine. It says nothing of vLLM, or of a trace."""


class Wire:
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
        while len(received) < (end := _HEADER + int.from_bytes(received[:_HEADER])):
            if not (chunk := self.socket.recv(1 << 16)):
                raise EOFError
            received += chunk
        self._received = received[end:]
        return pickle.loads(received[_HEADER:end])
