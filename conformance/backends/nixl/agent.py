"""The calls that vLLM makes on a NIXL agent."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

from conformance.backends.nixl.network import NETWORK, Copy, Piece
from conformance.probes.stand_in_errors import breach

_SELF = "NIXL_INIT_AGENT"
_registered: dict[str, list[tuple[int, int]]] = {}  # each agent's memory: address and bytes


class _Descriptors:
    """Rows of address, length, device, stride and count. An index runs on through the rows."""

    def __init__(self, agent: str, rows: list[list[int]]) -> None:
        self.agent, self._rows = agent, rows
        self._starts = list(accumulate((row[-1] for row in rows), initial=0))

    def piece(self, index: int) -> Piece:
        row = bisect_right(self._starts, index) - 1
        first, size, _, stride, count = self._rows[row]
        address = first + stride * (block := index - self._starts[row])
        memory = _registered.get(self.agent, ())
        if not any(0 <= address - start <= length - size for start, length in memory):
            raise IndexError("a transfer reaches outside its agent's registered memory")
        return Piece(address, size, block, count)


class Agent:
    def __init__(self, name: str, config: object) -> None:
        self._name = name

    def get_reg_descs(self, ranges: list[Any], mem_type: str) -> list[tuple[int, int]]:
        return [(address, length) for address, length, *_ in ranges]

    def register_memory(self, ranges: list[tuple[int, int]], backends: object = None) -> None:
        _registered.setdefault(self._name, []).extend(ranges)

    def deregister_memory(self, ranges: object) -> None:
        _registered.pop(self._name, None)

    def get_agent_metadata(self) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        return metadata.decode()

    def check_remote_metadata(self, agent: str) -> bool:
        return agent in _registered

    def prep_xfer_dlist(self, agent: str, rows: Any, mem_type: object = None) -> _Descriptors:
        return _Descriptors(self._name if agent == _SELF else agent, rows.tolist())

    def make_prepped_xfer(
        self,
        operation: str,
        local: _Descriptors,
        local_indices: Any,
        remote: _Descriptors,
        remote_indices: Any,
        notif_msg: bytes,
    ) -> Copy:
        here = [local.piece(int(index)) for index in local_indices]
        there = [remote.piece(int(index)) for index in remote_indices]
        if [piece.size for piece in here] != [piece.size for piece in there]:
            raise ValueError("the two sides of a transfer differ in size")
        ends = (there, here) if operation == "READ" else (here, there)
        return Copy(list(zip(*ends, strict=True)), remote.agent, notif_msg)

    def transfer(self, copy: Copy) -> str:
        copy.state = "PROC"  # a handle may be posted again
        NETWORK.copies.append(copy)
        NETWORK.begun.append(copy)
        return copy.state

    def check_xfer_state(self, copy: Copy) -> str:
        """NIXL's bindings raise on an error's status, and never return it."""
        if copy.state == "ERR":
            raise breach(ConnectionError("NIXL_ERR_BACKEND"))
        return copy.state

    def release_xfer_handle(self, copy: Copy) -> None:
        """That cancels one that is under way."""
        if copy in NETWORK.copies:
            NETWORK.copies.remove(copy)

    def send_notif(self, agent: str, notif_msg: bytes) -> None:
        NETWORK.send(agent, notif_msg)

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        return {"the other agent": NETWORK.inboxes.pop(self._name, [])}

    def _needs_nothing(self, *_: object) -> None:
        """Nothing is kept for these, and no time is measured."""

    create_backend = remove_remote_agent = release_dlist_handle = _needs_nothing
    get_xfer_telemetry = _needs_nothing
