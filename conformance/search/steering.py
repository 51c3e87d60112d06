"""Open an example with what the search has not yet reached."""

from collections.abc import Collection
from random import Random

from conformance.check.requests import Phase
from conformance.search import moves
from conformance.search.client import Client
from conformance.search.examples import Mover
from conformance.search.shapes import PICKS, Manner, Shape, Stops
from conformance.trace.ops import STEP, fresh_ids

# These take an engine with a small pool, or one that chunks prompts.
NEED_TIGHT_ENGINE = {"preemption", "abort: preempted", "abort: mid-prefill"}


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
        run.move(moves.run_out_of_blocks, [shape(), shape()])
        run.move(moves.abort_victim, "preempted", 0, Manner())
        run.move(Client.step, 1)
    for phase in (Phase.WAITING, Phase.PREFILL, Phase.DECODE, Phase.ENDED):
        if f"abort: {phase}" in missing:
            run.move(moves.abort_in_phase, phase, shape(), 0, Manner())
    if "ended: stop" in missing:
        run.move(moves.serve, shape()._replace(trait=Stops(random.randrange(PICKS))), 1)
