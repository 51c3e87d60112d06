"""The ways that a request takes from a prefill to a decode engine, and what goes wrong on them."""

from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple, get_args

from conformance.trace.ops import (
    STEP,
    Abort,
    AbortPrefill,
    DelayMessages,
    DeliverMessages,
    HandOver,
    Op,
    StepPrefill,
    Transfer,
    Wait,
)

Mishap = Literal["abort", "abort both", "failure", "delay", "loss", "short wait", "wait", "silence"]


class Route(NamedTuple):
    is_prefilled: bool = True
    mishap: Mishap | None = None
    # Steps of both engines before the mishap. With None, it comes before the hand-over too.
    steps: int | None = 0


_CALM = (Route(), Route(), Route(), Route(steps=1), Route(steps=None), Route(is_prefilled=False))
ROUTES = [
    *_CALM * 12,
    *(Route(True, *each) for each in product(get_args(Mishap), (None, 0, 1, 2))),
    Route(),  # an odd number, so that each goes with any other choice in turn
]


def operations(name: str, route: Route, lease: int) -> Iterator[Op]:
    """What follows the add. With no mishap, one that is not handed over at once is left."""
    if route.steps is None:
        yield from [StepPrefill(2)] if route.mishap else ()
    else:
        yield from (HandOver(name), *(StepPrefill(), STEP) * route.steps)
    match route.mishap:
        case "abort" | "abort both":
            yield AbortPrefill(name)
        case "short wait" | "wait":
            yield Wait(lease + 2 if route.mishap == "wait" else lease - lease // 3)
        case "delay" | "loss" | "silence":
            yield DelayMessages()
    if route.mishap and route.steps is None:
        yield from (HandOver(name), STEP)
    match route.mishap:
        case "abort both":
            yield Abort(name)
        case "failure":
            yield from (StepPrefill(), STEP, Transfer(name, fails=True))
        case "loss":
            yield from (StepPrefill(), STEP, Transfer(name), DeliverMessages(lost=True))
        case "silence":
            yield from (Wait(lease + 2), DeliverMessages(lost=route.steps == 1))
