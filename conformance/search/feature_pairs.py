"""Which features have run together, so that those which have not get their turn."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations

from conformance.drive.setup import Setup
from conformance.triage.needs import SIZES


class Mixes:
    def __init__(self) -> None:
        self._engines: Counter[tuple[str, str]] = Counter()

    def note(self, setup: Setup) -> None:
        self._engines.update(_pairs(setup))

    def rarest(self, setups: Iterable[Setup]) -> Setup:
        return max(setups, key=self._rarity)

    def _rarity(self, setup: Setup) -> float:
        """A mean, or engines with every feature on would win, and each would hide the others."""
        pairs = _pairs(setup)
        return sum(1 / (1 + self._engines[pair]) for pair in pairs) / len(pairs)


def _pairs(setup: Setup) -> list[tuple[str, str]]:
    return list(combinations(sorted({setup.model, setup.front, *_features(setup.settings)}), 2))


def _features(settings: dict[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _features(value)
        elif name not in SIZES:
            yield f"{name}={value}" if isinstance(value, bool | str) else name
