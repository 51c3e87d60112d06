"""Open an example with a try at each core situation that the search has not yet reached."""

from collections.abc import Collection
from random import Random

from conformance.model.requests import Phase
from conformance.run.run import Run
from conformance.search.client import Client
from conformance.search.machine import Lifecycle
from conformance.search.shapes import Shape, random_shape
from conformance.trace.ops import STEP, Abort, Finish

# These take an engine with a small pool, or one that chunks prompts.
NEED_TIGHT_ENGINE = {"preemption", "abort: preempted", "abort: mid-prefill"}
_ABORTS_WHEN_PREEMPTED = 1


def steer(run: Run, missing: Collection[str], random: Random) -> None:
    machine = Lifecycle(run)
    client: Client = machine._client

    def shape(trait: str = "plain") -> Shape:
        return random_shape(random)._replace(trait=trait)

    if "idle step" in missing:
        client.do(STEP)
    if "abort: unknown" in missing:
        client.do(Abort(client.fresh_id()))
    if "preemption" in missing or "abort: preempted" in missing:
        machine.crowd([shape(), shape()], stagger=1, then=_ABORTS_WHEN_PREEMPTED)
    for phase in (Phase.WAITING, Phase.PREFILL, Phase.DECODE, Phase.ENDED):
        if f"abort: {phase}" in missing:
            machine.abort_in_phase(phase, shape(), steps=0)
    if "ended: stop" in missing:
        client.do(Finish(client.add(shape("stop"), prompt=1).id))
