"""Open an example with what the search has not yet reached, or its engine has not yet done."""

from collections.abc import Collection
from random import Random

from conformance.search import moves
from conformance.search.client import Client
from conformance.search.examples import Mover
from conformance.search.machine import PHASES
from conformance.search.shapes import PICKS, Begins, Manner, Shape, Stops
from conformance.trace.ops import STEP, fresh_ids

# These take an engine with a small pool, or one that chunks prompts.
NEED_TIGHT_ENGINE = {"preemption", "abort: preempted", "abort: mid-prefill"}
_SHARES_AN_OPENING = 0.4


def try_the_cache(run: Mover, random: Random) -> None:
    """While the pool is empty. Later on, most of what was cached is evicted before it is hit."""
    first, again, third = (
        Shape(random.randrange(PICKS), random.randrange(3), id=name)
        for name in ("first", "again", "third")
    )
    if random.random() < _SHARES_AN_OPENING:
        run.move(moves.share_an_opening, (first, again, third), random.uniform(0.3, 0.9))
    else:
        sharing = Begins(0, "its prompt", at_least_one_more=random.random() < 0.5)
        run.move(moves.ask_twice, first, again._replace(trait=sharing))


def steer(run: Mover, missing: Collection[str], random: Random) -> None:
    # The machine's own IDs are in lower case.
    new_id = map(str.upper, fresh_ids()).__next__

    def shape() -> Shape:
        return Shape(random.randrange(PICKS), random.randrange(PICKS), id=new_id())

    if "idle step" in missing:
        run.move(Client.do, STEP)
    if "abort: unknown" in missing:
        run.move(Client.abort, new_id(), Manner())
    if "preemption" in missing or "abort: preempted" in missing:
        run.move(moves.crowd, [shape(), shape()], 1)
        run.move(moves.abort_victim, "preempted", 0, Manner())
        run.move(Client.step, 1)
    for phase in PHASES:
        if f"abort: {phase}" in missing:
            run.move(moves.abort_in_phase, phase, shape(), 0, Manner())
    if "ended: stop" in missing:
        run.move(moves.serve, shape()._replace(trait=Stops(random.randrange(PICKS))), 1)
