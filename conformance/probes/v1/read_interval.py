"""How often to read the whole of something large, so that its size costs a transition nothing."""


class Pace:
    def __init__(self, always_up_to: int, items_per_turn: int = 32) -> None:
        self._always_up_to, self._items_per_turn = always_up_to, items_per_turn
        self._saved = float("inf")

    def is_due(self, size: int) -> bool:
        """Ask once in each turn. The first is always due."""
        self._saved += self._items_per_turn
        if size > self._always_up_to and size > self._saved:
            return False
        self._saved = 0
        return True

    def hasten(self) -> None:
        self._saved = float("inf")
