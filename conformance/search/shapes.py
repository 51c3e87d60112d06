"""The shape of a request, drawn without knowing the engine and then fitted to it.

Hypothesis replays and mutates its draws, so they must not depend on what the engine did. A draw
is therefore a `pick`: a number that chooses among whatever is there when it is used.
"""

from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import NamedTuple, TypeVar

from hypothesis import strategies as st

from conformance.observation.profile import Profile

_T = TypeVar("_T")
_PICKS = 120  # has many divisors, so that short lists are chosen from evenly
# Longer than this costs steps and reaches nothing new, unless the blocks are that large.
_LONGEST_IN_BLOCKS = 24

picks = st.sampled_from(range(_PICKS))


class Shape(NamedTuple):
    prompt: int
    output: int
    trait: str
    detail: int


_TRAITS = ("plain",) * 6 + ("prefix",) * 4 + ("stop",) * 2 + ("children", "reused ID", "deaf")


def _shape_of(drawn: bytes) -> Shape:
    prompt, output, trait, detail = (byte % _PICKS for byte in drawn)
    return Shape(prompt, output, chosen(_TRAITS, trait), detail)


# One draw for the four, since a draw costs Hypothesis as much as a step costs vLLM.
shapes = st.binary(min_size=4, max_size=4).map(_shape_of)


def random_shape(random: Random) -> Shape:
    return _shape_of(random.randbytes(4))


def chosen(options: Sequence[_T], pick: int) -> _T:
    return options[pick % len(options)]


def longest_prompt(profile: Profile) -> int:
    return max(1, min(profile.max_model_len - 1, _LONGEST_IN_BLOCKS * profile.block_size))


@lru_cache(maxsize=8)
def _edges(profile: Profile) -> list[int]:
    """Block, chunk, budget, pool and model length, each plus and minus one."""
    block, longest = profile.block_size, longest_prompt(profile)
    limits = (2, block, 2 * block, 3 * block, profile.chunk, profile.token_budget, longest)
    around = {edge + step for edge in (*limits, profile.blocks * block) for step in (-1, 0, 1)}
    return sorted(length for length in around if 0 < length <= longest)


def length_for(profile: Profile, pick: int) -> int:
    """Half of all lengths sit on an edge, and the rest are spread over all that fit."""
    if pick < _PICKS // 2:
        return chosen(_edges(profile), pick)
    return 1 + (pick - _PICKS // 2) * 2 * longest_prompt(profile) // _PICKS


def max_tokens_for(profile: Profile, prompt: int, pick: int) -> int:
    """Mostly a few; otherwise up to and past the end of a block, or of the model's length."""
    to_block = -prompt % profile.block_size
    room = profile.max_model_len - prompt
    edges = (to_block + 1, to_block + 2, to_block + profile.block_size + 2, room, room + 2)
    return min(max(1, chosen((1, 2, 3, 1, 2, 4, 6, *edges), pick)), 40)
