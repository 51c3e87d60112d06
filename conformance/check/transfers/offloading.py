"""Offloading: the shadow of host memory, and what a block that was loaded back has been through."""

from typing import NamedTuple

from conformance.check.block_contents import NOTHING, Content, Memory
from conformance.check.transfers.any_connector import FAILED
from conformance.check.transfers.base import Transfers
from conformance.observation.events import Moment, Moved
from conformance.observation.profile import OFFLOADING


class _Change(NamedTuple):
    execution: int
    source: int  # the block whose content it then had, in part or whole. 0 for none


class Offloading(Transfers):
    kind = OFFLOADING

    def attach(self, memory: Memory) -> None:
        self._device, memory.on_change = memory, self._note_change
        self._places: dict[int, tuple[Content, str]] = {}
        self._changes: dict[int, _Change] = {}
        self._copies: list[int] = []  # made from another block in this execution
        self._suspects: dict[int, str] = {}
        self._execution = 0

    def begin_execution(self) -> None:
        self._execution += 1
        self._copies = []

    def move(self, moved: Moved) -> None:
        for block, place in moved.pairs:
            if moved.has_failed and moved.stores:
                self._places[place] = NOTHING, "a block's store has failed"
            elif moved.has_failed:
                self._device.put(block, NOTHING)
                self._suspects[block] = FAILED
            elif moved.stores:
                content = self._device.content(block)._replace(writes=())
                self._places[place] = content, self._suspect_in_store(block, moved)
            else:
                self._load(block, place, moved.moment)

    def suspect(self, block: int) -> str | None:
        return self._suspects.get(block)

    def _note_change(self, block: int, source: int) -> None:
        self._changes[block] = _Change(self._execution, source)
        if source not in (0, block):
            self._copies.append(block)
        if suspect := self._suspects.get(source):
            self._suspects[block] = suspect
        else:
            self._suspects.pop(block, None)

    def _load(self, block: int, place: int, moment: Moment) -> None:
        content, suspect = self._places.get(place, (NOTHING, "loaded, and never stored"))
        self._device.put(block, content)
        self._suspects[block] = suspect
        for copy in self._copies if moment is not Moment.AFTER_MODEL else ():
            if self._changes[copy] == (self._execution, block):
                self._suspects[copy] = "a block is copied before the wait for its load"

    def _suspect_in_store(self, block: int, moved: Moved) -> str:
        change = self._changes.get(block, _Change(0, 0))
        is_awaited = moved.moment is not Moment.AFTER_MODEL
        if is_awaited and change.execution == self._execution:
            return "a block is written before the wait for its store"
        if change.execution > self._execution - moved.age:
            return "a block is written while its store is under way"
        return self._suspects.get(block, "a block is stored as a prefix that it does not hold")
