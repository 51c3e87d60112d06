"""The shadow of offloaded blocks, and what a block that was loaded back has been through."""

from conformance.observation import Moved

# A block's cache group, and a prefix for each position, or the one of its Mamba state.
Content = tuple[int, list[int]]
NOTHING: Content = (-1, [])


class HostMemory:
    def __init__(self, device: dict[int, Content]) -> None:
        self._device = device
        self._places: dict[int, tuple[Content, str]] = {}
        self._changes: dict[int, tuple[int, str]] = {}  # the latest: in which execution, and how
        self.histories: dict[int, str] = {}  # of blocks that hold what was loaded
        self.execution = 0

    def note_change(self, block: int, how: str, source: int = 0) -> None:
        """`source` is the block whose content it has, in part or whole."""
        self._changes[block] = self.execution, how
        if history := self.histories.get(source):
            self.histories[block] = history
        else:
            self.histories.pop(block, None)

    def move(self, moved: Moved) -> None:
        for block, place in moved.pairs:
            if moved.stores:
                group, cells = self._device.get(block, NOTHING)
                self._places[place] = (group, list(cells)), self._history(block, moved.age)
            else:
                (group, cells), history = self._places.get(place, (NOTHING, "was never stored"))
                self._device[block] = group, list(cells)
                self.note_change(block, "loaded into")
                self.histories[block] = history

    def _history(self, block: int, age: int) -> str:
        execution, how = self._changes.get(block, (0, ""))
        if execution > self.execution - age or how == "zeroed":
            return f"was {how} before its store had run"
        return self.histories.get(block, "did not hold that prefix when it was stored")
