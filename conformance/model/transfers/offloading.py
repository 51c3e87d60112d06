"""The shadow of offloaded blocks, and what a block that was loaded back has been through."""

from typing import NamedTuple

from conformance.observation.events import Moment, Moved

# A block's cache group, and a prefix for each position, or the one of its Mamba state.
Content = tuple[int, list[int]]
NOTHING: Content = (-1, [])


class _Change(NamedTuple):
    execution: int
    source: int  # the block whose content it then had, in part or whole. 0 for none


class HostMemory:
    def __init__(self, device: dict[int, Content], is_used: bool) -> None:
        self._device, self._is_used = device, is_used
        self._places: dict[int, tuple[Content, str]] = {}
        self._changes: dict[int, _Change] = {}
        # For blocks that hold what was loaded: what is at fault, should that prove to be wrong.
        self.suspects: dict[int, str] = {}
        self.execution = 0

    def note_change(self, block: int, source: int = 0) -> None:
        # This is called for every block that a step writes.
        if not self._is_used:
            return
        self._changes[block] = _Change(self.execution, source)
        if suspect := self.suspects.get(source):
            self.suspects[block] = suspect
        else:
            self.suspects.pop(block, None)

    def move(self, moved: Moved) -> None:
        for block, place in moved.pairs:
            if moved.stores:
                group, cells = self._device.get(block, NOTHING)
                self._places[place] = (group, list(cells)), self._suspect_in_store(block, moved)
            else:
                self._load(block, place, moved.moment)

    def _load(self, block: int, place: int, moment: Moment) -> None:
        (group, cells), suspect = self._places.get(place, (NOTHING, "loaded, and never stored"))
        self._device[block] = group, list(cells)
        self.note_change(block)
        self.suspects[block] = suspect
        for copy, change in self._changes.items() if moment is not Moment.AFTER_MODEL else ():
            if change == (self.execution, block):
                self.suspects[copy] = "a block is copied before the wait for its load"

    def _suspect_in_store(self, block: int, moved: Moved) -> str:
        change = self._changes.get(block, _Change(0, 0))
        is_awaited = moved.moment is not Moment.AFTER_MODEL
        if is_awaited and change.execution == self.execution:
            return "a block is written before the wait for its store"
        if change.execution > self.execution - moved.age:
            return "a block is written while its store is under way"
        return self.suspects.get(block, "a block is stored as a prefix that it does not hold")
