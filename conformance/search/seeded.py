"""A Hypothesis backend whose draws follow from a seed and from nothing else.

Hypothesis's own mixes in the constants of whichever modules it takes for the user's, so the same
seed gives other examples in a checkout than in an installed copy.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from random import Random
from typing import Any

from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

BACKEND = "vllm-conformance"
AVAILABLE_PROVIDERS[BACKEND] = f"{__name__}.Seeded"
_random: ContextVar[Random] = ContextVar("random")
# How far a draw may go on a side that its strategy leaves open.
_OPEN_RANGES, _OPEN_SIZE = (4, 256, 1 << 16, 1 << 64), 16


@contextmanager
def drawing_from(random: Random) -> Iterator[None]:
    before = _random.set(random)
    try:
        yield
    finally:
        _random.reset(before)


class Seeded(PrimitiveProvider):
    lifetime = "test_case"

    def __init__(self, data: Any, /) -> None:
        super().__init__(data)
        self._random = _random.get()

    def draw_boolean(self, p: float = 0.5) -> bool:
        return self._random.random() < p

    def draw_integer(
        self,
        min_value: int | None = None,
        max_value: int | None = None,
        *,
        weights: dict[int, float] | None = None,
        shrink_towards: int = 0,
    ) -> int:
        if weights and self._random.random() < sum(weights.values()):
            return self._random.choices(list(weights), list(weights.values()))[0]
        if min_value is None or max_value is None:
            reach = self._random.choice(_OPEN_RANGES)
            min_value = min(0, max_value or 0) - reach if min_value is None else min_value
            max_value = max(0, min_value) + reach if max_value is None else max_value
        return self._random.randrange(min_value, max_value + 1)

    def draw_float(
        self,
        *,
        min_value: float = -math.inf,
        max_value: float = math.inf,
        allow_nan: bool = True,
        smallest_nonzero_magnitude: float,
    ) -> float:
        reach = self._random.choice(_OPEN_RANGES)
        low = max(min_value, min(0, max_value) - reach)
        value = self._random.uniform(low, min(max_value, max(0, low) + reach))
        is_allowed = abs(value) >= smallest_nonzero_magnitude and min_value <= value <= max_value
        return value if is_allowed else min_value

    def draw_string(self, intervals: Any, *, min_size: int = 0, max_size: int = _OPEN_SIZE) -> str:
        size = self._size(min_size, max_size) if len(intervals) else 0
        return "".join(chr(intervals[self._random.randrange(len(intervals))]) for _ in range(size))

    def draw_bytes(self, min_size: int = 0, max_size: int = _OPEN_SIZE) -> bytes:
        return self._random.randbytes(self._size(min_size, max_size))

    def _size(self, least: int, most: int) -> int:
        return self._random.randint(least, min(most, least + _OPEN_SIZE))
