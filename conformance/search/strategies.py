"""Strategies for the arguments of the machine's rules. Each shrinks toward the plainest."""

from dataclasses import replace
from itertools import cycle, product
from typing import TypeVar, get_args

from hypothesis import strategies as st

from conformance.observation.calls import MEMORIES, PAUSE_MODES
from conformance.observation.facts import CUMULATIVE, DELTA, FINAL
from conformance.search.common_traits import Theme
from conformance.search.routes import ROUTES
from conformance.search.shapes import (
    PICKS,
    Begins,
    Children,
    Constrained,
    Converses,
    Gap,
    HangsUp,
    Link,
    Manner,
    NeverReads,
    Penalized,
    Picture,
    ReusesId,
    Shape,
    Stops,
    Trait,
)
from conformance.trace.ops import AT_ONCE, LATER, STRING, LoadAdapter, Pause

_T = TypeVar("_T")


def among(*options: _T) -> st.SearchStrategy[_T]:
    """An option that is given twice is twice as likely."""
    return st.sampled_from(options)


def once_in(times: int) -> st.SearchStrategy[bool]:
    return among(*[False] * (times - 1), True)


_SHARINGS = ("its prompt", "all of mine", "half its prompt", "its prompt and answer")
_BEGINNINGS = [Begins(*each) for each in product(range(3), _SHARINGS, (False, True))]  # type: ignore[arg-type]
_SESSIONS = [Converses(*each) for each in product((0, 1, 2, 3), (2, 2, 3), (False, False, True))]
_TRAITS: list[Trait] = [
    *[None] * 96,
    *[Penalized()] * 48,
    *_BEGINNINGS * 3,
    *(each._replace(with_another_key=True) for each in _BEGINNINGS),
    *(each._replace(skips_cache=True) for each in _BEGINNINGS),
    *map(Stops, range(48)),
    *(Stops(position, STRING) for position in range(24)),
    *(Constrained(*each) for each in product((0, 0, 1, 2, None) * 2, (False, False, False, True))),
    *[Children(2), Children(3)] * 12,
    *map(ReusesId, range(24)),
    *[NeverReads()] * 24,
    *_SESSIONS,
    *[HangsUp(*each) for each in product(range(4), (False, True))] * 3,
]
_PICTURES = [Picture(which, after) for which in range(4) for after in get_args(Gap)]
_LAYOUTS = [
    *[()] * 72,
    *[(picture,) for picture in _PICTURES] * 6,
    *product(_PICTURES, repeat=2),
    *list(product(_PICTURES, repeat=3))[::23],
]
_layouts = among(*_LAYOUTS)
_HAS = ("nothing", "nothing", "nothing", "a block", "half", "whole blocks", "whole blocks", "all")
_LOADS = (LATER, LATER, LATER, AT_ONCE)
_UNSURE, _BAD_BLOCKS = (0, 0, 0, 0, 1, 3), (None,) * 5 + (0, 1, 1)
_LINKS = product(_HAS, _LOADS, _UNSURE, _BAD_BLOCKS, (False, False, True))
_links = among(*(Link(*each)._replace(route=route) for each, route in zip(_LINKS, cycle(ROUTES))))
picks = st.integers(0, PICKS - 1)
few_steps = st.integers(0, 3)
manners = among(*(Manner(*each) for each in product((False, True), (False, False, True))))
_PAUSES = (
    *(Pause(), Pause(generation=True), Pause(clear_cache=True)),
    Pause(clear_cache=True, generation=True),
    *(Pause(sleep=True, level=level) for level in range(3)),
)
pauses = among(*(replace(pause, mode=mode) for pause in _PAUSES for mode in PAUSE_MODES))
first_wakes = among("", *MEMORIES)
replacements = among(
    *map(LoadAdapter, (1, 1, 2, 2), ("", "other", "adapter-1", "adapter-1"), (2, 0, 0, 1))
)


@st.composite
def _shapes(draw: st.DrawFn, traits: st.SearchStrategy[Trait]) -> Shape:
    prompt, output, (priority, outputs, adapter) = draw(picks), draw(picks), draw(_options)
    trait, pictures = draw(traits), draw(_layouts)
    return Shape(prompt, output, priority, outputs, adapter, trait, pictures, draw(_links))


# One draw for priority, outputs and adapter, since draws are a good part of a search's time.
_options = among(*product(range(3), (CUMULATIVE, CUMULATIVE, DELTA, FINAL), range(4)))
shapes = _shapes(among(*_TRAITS))
plain_shapes = _shapes(st.none())
_SHARED_TRAITS: list[Trait] = [
    *[None] * 108,
    *_BEGINNINGS * 3,
    *_SESSIONS * 2,
    *[Children(2), Children(3)] * 15,
    *map(Stops, range(12)),
]
themes = st.builds(
    Theme,
    among("any", "any", "any", "longest", "longest", "half", "short"),
    among(*_SHARED_TRAITS),
    st.none() | _links,
    st.none() | _layouts,
)
