"""Which pairs and triples of features have been at work in one example, and which to aim at."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from random import Random

from conformance.findings.results import COMBINATIONS
from conformance.search.features import APART, FEATURES

# A pair that is still missing counts for as much as so many triples.
_PAIR = 40.0


@cache
def _allowed(size: int) -> int:
    return sum(
        APART.isdisjoint(map(frozenset, combinations(each, 2)))
        for each in combinations(FEATURES, size)
    )


class Combinations:
    def __init__(self, random: Random, met: set[tuple[str, ...]]) -> None:
        self._random, self._met = random, met
        self._tries: Counter[tuple[str, ...]] = Counter()
        self._counts: Counter[int] = Counter()

    @property
    def shares(self) -> dict[str, tuple[int, int]]:
        return {name: (self._counts[size], _allowed(size)) for size, name in COMBINATIONS.items()}

    def note(self, at_work: Sequence[str]) -> None:
        for size in COMBINATIONS:
            new = set(combinations(sorted(at_work), size)) - self._met
            new = {each for each in new if APART.isdisjoint(map(frozenset, combinations(each, 2)))}
            self._met |= new
            self._counts[size] += len(new)

    def choose(
        self,
        given: Sequence[str],
        among: Sequence[str],
        size: int,
        can_go_together: Callable[[list[str]], object] = lambda _: True,
    ) -> list[str]:
        """`given`, and then one by one those of `among` that add most to what has been met."""
        chosen = list(given)
        left = [name for name in among if name not in given]
        self._random.shuffle(left)
        gains = {name: self._gain(name, chosen) for name in left}
        # The first also needs a partner.
        for name in left:
            wants = sorted((-self._want(name, other), other) for other in left if other != name)
            partners = (
                -want for want, other in wants if want and can_go_together([*given, name, other])
            )
            gains[name] += next(partners, 0)
        while gains and len(chosen) < len(given) + size:
            del gains[best := max(gains, key=gains.__getitem__)]
            if can_go_together([*chosen, best]):
                chosen.append(best)
                gains = {name: self._gain(name, chosen) for name in gains}
        return chosen

    def note_aim(self, names: Sequence[str]) -> None:
        """What is often aimed at and never met may be out of reach, and is aimed at less."""
        self._tries.update(combinations(sorted(names), 2))

    def worth(self, names: Sequence[str]) -> float:
        return sum(self._want(*pair) for pair in combinations(names, 2))

    def _want(self, one: str, other: str) -> float:
        pair = (one, other) if one < other else (other, one)
        if pair in self._met or frozenset(pair) in APART:
            return 0.0
        return _PAIR / (1 + self._tries[pair] ** 2 / 8)

    def _gain(self, name: str, chosen: Sequence[str]) -> float:
        triples = (tuple(sorted((name, *pair))) for pair in combinations(chosen[-4:], 2))
        is_new = (
            each not in self._met and self._met.issuperset(combinations(each, 2))
            for each in triples
        )
        return sum(self._want(name, other) for other in chosen) + sum(is_new)
