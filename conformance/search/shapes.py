"""The shape of a request, which is drawn without knowing the engine and then fitted to it.

Hypothesis replays and shrinks its draws, so they must not depend on what the engine did. A `pick`
is a number that chooses among whatever is there when it is used.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

from conformance.check.caches import caches_of
from conformance.check.caches.local import Local
from conformance.observation.facts import CUMULATIVE, Embeds, Image
from conformance.observation.profile import Profile
from conformance.search.routes import Route
from conformance.trace.ops import LATER, TOKEN

_T = TypeVar("_T")
PICKS = 120  # has many divisors, so that short lists are chosen from evenly
# Longer than this costs steps and reaches nothing new, unless the blocks are that large.
_LONGEST_IN_BLOCKS = 24
_FARTHEST_END = 20  # in tokens, of the model's length, that an answer is let run into


class Begins(NamedTuple):
    """As an earlier request did."""

    recency: int  # 0 for the latest
    sharing: Literal["its prompt", "all of mine", "half its prompt", "its prompt and answer"]
    at_least_one_more: bool
    with_another_key: bool = False
    skips_cache: bool = False  # as a request for its prompt's logprobs does


class Stops(NamedTuple):
    position: int  # a pick
    on: str = TOKEN


class Constrained(NamedTuple):
    """By a grammar."""

    compiles_after: int | None  # steps. With None, it waits for the next request that has one
    fails: bool


class Converses(NamedTuple):
    """Its prompt comes as several inputs of a session."""

    first_share: int  # in quarters
    inputs: int
    stops: bool


class Penalized(NamedTuple):
    pass


class Children(NamedTuple):
    n: int


class ReusesId(NamedTuple):
    which: int  # a pick among the ended requests


class Salted(NamedTuple):
    salt: int


class Asks(NamedTuple):
    """For plain fields of vLLM's."""

    params: str


class NeverReads(NamedTuple):
    pass


class HangsUp(NamedTuple):
    """While it is being added."""

    turns: int
    slow_send: bool = False


Trait = (
    Begins
    | Stops
    | Constrained
    | Converses
    | Penalized
    | Children
    | ReusesId
    | Salted
    | Asks
    | NeverReads
    | HangsUp
    | None
)


Gap = Literal["nothing", "a token", "the block's end"]


class Picture(NamedTuple):
    which: int  # of a few, so that requests share them
    after: Gap


class Link(NamedTuple):
    """What the scripted connector or a pair's proxy does for a request, where there is one."""

    has: Literal["nothing", "a block", "half", "whole blocks", "all"] = "nothing"
    load: str = LATER
    unsure: int = 0
    bad_block: int | None = None
    sends: bool = False
    route: Route = Route()


class Shape(NamedTuple):
    prompt: int  # a pick
    output: int  # a pick
    priority: int = 0
    outputs: str = CUMULATIVE
    adapter: int = 0
    trait: Trait = None
    pictures: tuple[Picture, ...] = ()
    link: Link = Link()
    id: str = ""


class Manner(NamedTuple):
    """How a client gives up, on an engine that has streams."""

    hang_up: bool = False
    mid_step: bool = False


def chosen(options: Sequence[_T], pick: int) -> _T:
    return options[pick % len(options)]


def longest_prompt(profile: Profile) -> int:
    return max(1, min(profile.longest_prompt, _LONGEST_IN_BLOCKS * profile.block_size))


@lru_cache(maxsize=8)
def _edges(profile: Profile) -> list[int]:
    """Block, window, chunk, budget, pool and model length, each plus and minus one."""
    block, longest = profile.block_size, longest_prompt(profile)
    caches = caches_of(profile)
    sizes = {block, *(cache.block_size for cache in caches if cache.grows)}
    limits = [size * times for size in sizes for times in (1, 2, 3)]
    limits += [cache.details for cache in caches if isinstance(cache, Local)]
    limits += [2, profile.chunk, profile.token_budget, longest]
    around = {edge + step for edge in (*limits, profile.blocks * block) for step in (-1, 0, 1)}
    return sorted(length for length in around if 0 < length <= longest)


def length_for(profile: Profile, pick: int) -> int:
    """Half of all lengths sit on an edge, and the rest are spread over all that fit."""
    if pick < PICKS // 2:
        return chosen(_edges(profile), pick)
    return 1 + (pick - PICKS // 2) * 2 * longest_prompt(profile) // PICKS


def remote_for(profile: Profile, prompt: int, link: Link) -> int:
    block = profile.block_size
    tokens = {"a block": block, "half": prompt // 2, "whole blocks": prompt // block * block}
    return {"nothing": 0, "all": prompt, **tokens}[link.has]


def images_for(profile: Profile, pictures: Sequence[Picture]) -> Iterator[Image]:
    """Of sizes such that one fills the encoder's cache, or two do not fit, or several do."""
    return _laid_out(
        pictures, profile.block_size, min(profile.largest_image, 3 * profile.block_size)
    )


def embeds_for(profile: Profile, pictures: Sequence[Picture], prompt: int) -> tuple[Embeds, ...]:
    """They lie where images would. One that comes first and alone is the whole prompt."""
    if [picture.after for picture in pictures] in (["nothing"], ["the block's end"]):
        return (Embeds(pictures[0].which, 0, prompt),)
    places = _laid_out(pictures, profile.block_size, 2 * profile.block_size)
    return tuple(Embeds(each.id, each.at, each.tokens) for each in places)


def _laid_out(pictures: Sequence[Picture], block: int, largest: int) -> Iterator[Image]:
    end = 0
    for which, after in pictures:
        at = end + {"nothing": 0, "a token": 1, "the block's end": -end % block}[after]
        sizes = (2, largest // 2 + 1, largest - 1, largest)
        yield (image := Image(which, at, max(1, min(chosen(sizes, which), largest))))
        end = image.end


def max_tokens_for(profile: Profile, prompt: int, pick: int) -> int:
    """Mostly a few; otherwise up to and past the end of a block, or of the model's length."""
    to_block = -prompt % profile.block_size
    room = profile.max_model_len - prompt
    edges = [to_block + 1, to_block + 2, to_block + profile.block_size + 2]
    edges += (room, room + 2) if room <= _FARTHEST_END else (3, 5)
    return min(max(1, chosen((1, 2, 3, 1, 2, 4, 6, *edges), pick)), 40)
