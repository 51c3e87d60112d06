"""What the checks need to know of whatever holds blocks in a transfer.

This class is what holds for every connector, and stands in where an engine has none.
"""

from typing import ClassVar

from conformance.model.memory import Memory
from conformance.model.requests import Request
from conformance.observation.events import Moved


class Transfers:
    KINDS: ClassVar[dict[str, type["Transfers"]]] = {}
    kind: ClassVar[str] = ""  # as the probe names it in the `Profile`

    def __init_subclass__(cls) -> None:
        Transfers.KINDS[cls.kind] = cls

    def __init__(self) -> None:
        self.loading: set[Request] = set()  # a prefix is on its way into their blocks
        self.unused_loads: set[Request] = set()  # on its way or there, and they have not run since

    def begin_load(self, request: Request) -> None:
        self.loading.add(request)
        self.unused_loads.add(request)

    def end_load(self, request: Request) -> None:
        self.loading.discard(request)

    def holds_blocks_of(self, request: Request) -> bool:
        """Whether its blocks may outlast it."""
        return request in self.loading

    # The shadow memory calls the rest, in the worker's order of events.

    def attach(self, memory: Memory) -> None:
        """Before anything has run."""

    def begin_execution(self) -> None:
        """The worker has received its next batch."""

    def move(self, moved: Moved) -> None:
        raise NotImplementedError(f"the model of the connector {self.kind!r} moves no blocks")

    def suspect(self, block: int) -> str | None:
        """For a block that a transfer filled: what is at fault, should its content be wrong."""
        return None
