"""Any connector, as its base class shows it: what is under way, and what a load has written.

A load is taken to write the right state, at any time from its start until it is reported. So
whatever else changes one of its blocks meanwhile may come first or last, and spoils that block.
"""

from dataclasses import dataclass, field

from conformance.check.block_contents import NOTHING, Content, Memory
from conformance.check.caches import caches_of
from conformance.check.requests import Request
from conformance.check.transfers.base import Completion, Transfers
from conformance.observation.calls import Transfer
from conformance.observation.events import Filling, HandedOver, LookedUp, Reported
from conformance.observation.profile import ANY_CONNECTOR, SCRIPTED, Profile
from conformance.observation.snapshot import Units

_RACED, FAILED = "a block is written while its load is under way", "a block's load has failed"


@dataclass(eq=False)
class Load:
    contents: dict[int, Content]
    suspects: dict[int, str] = field(default_factory=dict)  # blocks that will not hold that


class AnyConnector(Transfers):
    kind = ANY_CONNECTOR
    hears_endings = True

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._caches = caches_of(profile)
        self._loads: dict[Request, Load] = {}
        self._targets: dict[int, Load] = {}
        self._at_once: list[Load] = []
        self._due: list[Load] = []
        self._suspects: dict[int, str] = {}
        self._void: dict[int, int] = {}  # each block, and for how many more executions
        self._memory = Memory()

    def attach(self, memory: Memory) -> None:
        self._memory, memory.on_change = memory, self._note_change

    def look_up(self, request: Request, lookup: LookedUp) -> None:
        if lookup.tokens is None:
            self.unanswered.add(request)
        else:
            self.unanswered.discard(request)

    def fill(self, request: Request, filling: Filling, tokens: list[int]) -> Load:
        contents: dict[int, Content] = {}
        for cache, table in zip(self._caches, filling.blocks, strict=True):
            contents |= cache.loaded(table, filling.start, tokens)
        load = Load(contents)
        if filling.is_async:
            self._loads[request] = load
            self._targets.update(dict.fromkeys(contents, load))
            self._begin(request, tuple(contents))
        else:
            self._at_once.append(load)
        return load

    def hand_over(self, request: Request, handed: HandedOver) -> None:
        self.unanswered.discard(request)
        if handed.keeps:
            self.sending.add(request)
            self._begin(request, handed.blocks)

    def report(
        self, told: Reported, requests: dict[str, Request]
    ) -> tuple[list[Completion], list[Load]]:
        """Gives the loads that are now over, too."""
        for load in (*self._loads.values(), *self._at_once) if told.bad_blocks else ():
            load.suspects.update(dict.fromkeys(load.contents.keys() & told.bad_blocks, FAILED))
        if told.bad_blocks:
            # The steps that are in flight have read them, and the scheduler drops their tokens.
            self._void |= dict.fromkeys(told.bad_blocks, self.profile.in_flight)
        completions: list[Completion] = []
        landed: list[Load] = []
        for way, names in (("load", told.loaded), ("send", told.sent)):
            for name in names:
                request = requests.get(name)
                under_way = self.loading if way == "load" else self.sending
                is_freed = bool(request and request.handovers and request not in self.in_use)
                completions.append(Completion(name, way, request in under_way, is_freed))
                if request and request in under_way:
                    under_way.remove(request)
                    self._end(request)
                    if way == "load" and (ended := self._loads.pop(request, None)):
                        if name in told.failed:
                            ended.suspects.update(dict.fromkeys(ended.contents, FAILED))
                        landed.append(ended)
        return completions, landed

    def _begin(self, request: Request, blocks: Units) -> None:
        self.in_use[request] = blocks

    def _end(self, request: Request) -> None:
        self.in_use.pop(request, None)
        self.announced.pop(request.name, None)

    def land(self, load: Load) -> None:
        """In the worker's order of events. A load at once waits for the next execution."""
        if load in self._at_once:
            self._due.append(load)
        else:
            self._write(load)

    def load_at_once(self) -> None:
        for load in self._due:
            self._write(load)
            self._at_once.remove(load)
        self._due = []

    def _write(self, load: Load) -> None:
        for block, content in load.contents.items():
            self._targets.pop(block, None)
            self._memory.put(block, NOTHING if block in load.suspects else content)
        self._suspects |= load.suspects

    def _note_change(self, block: int, source: int) -> None:
        if load := self._targets.get(block):
            load.suspects.setdefault(block, _RACED)
        if source not in self._suspects:
            self._suspects.pop(block, None)
        else:
            self._suspects[block] = self._suspects[source]

    def suspect(self, block: int) -> str | None:
        return self._suspects.get(block) or (
            "a block is read while its load is under way" if block in self._targets else None
        )

    def void_blocks(self) -> frozenset[int]:
        void = self._void
        self._void = {block: left - 1 for block, left in void.items() if left > 1}
        return frozenset(void)


class Scripted(AnyConnector):
    """Ours. A transfer ends on a worker only once the trace has said so."""

    kind = SCRIPTED

    def _begin(self, request: Request, blocks: Units) -> None:
        super()._begin(request, blocks)
        self.awaited[request] = set(range(self.profile.workers))

    def let_end(self, op: Transfer) -> None:
        for request, ranks in list(self.awaited.items()):
            if request.call.facts.id == op.id:
                ranks -= set(ranks) if op.rank is None else {op.rank}
                if not ranks:
                    del self.awaited[request]
