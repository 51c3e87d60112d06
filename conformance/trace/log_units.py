"""The two units that a timed trace does not state: of its hash IDs, and of its timestamps.

Mooncake's logs have 512 tokens and milliseconds. Those of `vllm bench serve` have the same keys,
with 16 tokens and seconds. Where a log does not bear its reading out, it is refused.
"""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from conformance.errors import BadInput
from conformance.trace.ops import HASHED_TOKENS

STEP_MILLISECONDS = 30
MILLISECONDS_IN = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_TOKENS_IN_BENCH = 16
_DATES = (1.5e12, 2.5e12)  # in milliseconds since 1970: the years 2017 to 2049
_ENOUGH_FOR_A_PACE = 5  # requests
_MOST_TOKENS_A_MILLISECOND = 10_000
_LONGEST_USUAL_GAP = 60_000


class Shape(NamedTuple):
    """Of one request."""

    place: str
    timestamp: float
    prompt: int
    ids: int


def tokens_per_id(shapes: Sequence[Shape]) -> int:
    """A log has an ID for the part of a block at a prompt's end, or leaves that part out."""
    hashed = [shape for shape in shapes if shape.ids]
    fitting = {size for size in (1 << bits for bits in range(21)) if not _misfit(hashed, size)}
    if usual := fitting & {HASHED_TOKENS, _TOKENS_IN_BENCH}:
        return max(usual)
    if fitting:
        # Of two that fit, the smaller leaves the ends of prompts out, which is the rarer way.
        exact = [size for size in fitting if all(e.ids * size >= e.prompt for e in hashed)]
        return min(exact or fitting)
    misfits = (_misfit(hashed, size) for size in (HASHED_TOKENS, _TOKENS_IN_BENCH))
    misfit = max(filter(None, misfits), key=hashed.index)
    raise BadInput(
        f"{misfit.place}: it has {misfit.ids} hash_ids for {misfit.prompt} tokens, and no "
        "usual block size fits every line; give the tokens of one ID with --hash-tokens"
    )


def _misfit(shapes: Sequence[Shape], size: int) -> Shape | None:
    return next((each for each in shapes if abs(each.ids * size - each.prompt) >= size), None)


def refuse_spare_ids(shapes: Sequence[Shape], size: int) -> None:
    """With too few, the rest of a prompt is its own."""
    for shape in shapes:
        if (shape.ids - 1) * size >= shape.prompt:
            raise BadInput(
                f"{shape.place}: {shape.ids} hash_ids cannot stand for {size} tokens each in "
                f"a prompt of {shape.prompt}; check --hash-tokens"
            )


def time_unit(shapes: Sequence[Shape], size: int) -> str:
    times = sorted({shape.timestamp for shape in shapes})
    for unit, milliseconds in MILLISECONDS_IN.items():
        if _DATES[0] <= times[0] * milliseconds <= times[-1] * milliseconds <= _DATES[1]:
            return unit
    unit = "s" if size == _TOKENS_IN_BENCH else "ms"
    if len(times) > 1:
        gap = median(later - earlier for earlier, later in pairwise(times))
        if _could_be_another(shapes, size, times, gap):
            raise BadInput(
                f"its timestamps are about {gap:g} apart, and may not be in {unit}; "
                f"give their unit with --time-unit {'|'.join(MILLISECONDS_IN)}"
            )
    return unit


def _could_be_another(shapes: Sequence[Shape], size: int, times: list[float], gap: float) -> bool:
    is_close = gap < STEP_MILLISECONDS
    if size == _TOKENS_IN_BENCH:
        return not is_close
    if is_close and (size != HASHED_TOKENS or any(time % 1 for time in times)):
        return True
    tokens = sum(shape.prompt for shape in shapes)
    is_too_fast = tokens > _MOST_TOKENS_A_MILLISECOND * (times[-1] - times[0] + gap)
    return len(shapes) >= _ENOUGH_FOR_A_PACE and (is_too_fast or gap > _LONGEST_USUAL_GAP)
