"""One engine of a pair. A load writes what its copy found in the other engine, right or wrong."""

from collections.abc import Collection

from conformance.check.block_contents import Content, Sequence
from conformance.check.requests import Request
from conformance.check.transfers.any_connector import AnyConnector, Load
from conformance.observation.events import Filling
from conformance.observation.profile import PAIRED, Profile

_NEVER_COPIED = "a block is reported as loaded, and was never copied"


class Arrival(Load):
    """What a copy has written. Its suspects say what is at fault, should that be wrong."""


class Paired(AnyConnector):
    kind = PAIRED
    patience = 16

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        # The pair's model keeps these. Transfers that wait for nothing any more, by cause:
        self.overdue: dict[str, set[Request]] = {}
        self.undisturbed: set[str] = set()  # clients' IDs
        self._copied: dict[int, str] = {}

    def content(self, block: int) -> Content:
        return self._memory.content(block)

    def fill(self, request: Request, filling: Filling, tokens: list[int]) -> Load:
        load = super().fill(request, filling, tokens)
        # The moment of each copy is known, so nothing need be assumed of a race.
        self._targets.clear()
        return load

    def land(self, load: Load) -> None:
        if isinstance(load, Arrival):
            for block, content in load.contents.items():
                self._memory.put(block, content)
            self._copied |= load.suspects
            return
        for block, (group, (due, *_), _) in load.contents.items():
            suspect = self._copied.pop(block, _NEVER_COPIED)
            reader = Sequence("", due.tokens, 0, 0)
            if not self._memory.has(block, group, reader, due.start, due.end):
                self._suspects[block] = load.suspects.get(block, suspect)

    def may_fail(self, request: Request) -> bool:
        return request.call.facts.id not in self.undisturbed

    def silences(self, silent: set[Request]) -> dict[str, Collection[Request]]:
        return {cause: requests & silent for cause, requests in self.overdue.items()}
