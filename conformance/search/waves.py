"""Beside the engine: a race of data-parallel ranks, their messages, clients and the operator."""

from random import Random

from conformance.observation.calls import PAUSE_MODES
from conformance.observation.ranks import READY
from conformance.run.ranks import RanksRun
from conformance.search.client import Client
from conformance.trace.ops import (
    Abort,
    Add,
    DelayMessages,
    Deliver,
    DeliverMessages,
    Op,
    Pause,
    ResetPrefixCache,
    Resume,
    Step,
)

_LONGEST_RACE = 60  # operations


def race(client: Client, seed: int) -> None:
    """Requests are few and short, since the protocol's edges are where a wave begins and ends."""
    run, random = client.run, Random(seed)
    assert isinstance(run, RanksRun)
    # Each race has odds of its own, so that in some a link or a rank lags far behind.
    odds: dict[object, float] = {}
    client.do(DelayMessages())
    for number in range(random.randrange(_LONGEST_RACE)):
        options = [*_of_ranks(run), *_of_callers(client, run, random, f"wave{number}")]
        kinds = [op if isinstance(op, Step | Deliver) else type(op) for op in options]
        for kind in kinds:
            odds.setdefault(kind, random.random() ** 2 * (4 if kind in options else 1))
        client.do(*random.choices(options, [odds[kind] for kind in kinds]))
    client.do(*[DeliverMessages()] * (random.random() < 0.8))
    if run.ranks.pause or client.ledger.paused:
        client.do(Resume())


def _of_ranks(run: RanksRun) -> list[Op]:
    ranks, in_transit = run.ranks.seen[:2]
    steps = (Step(rank=rank) for rank, state in enumerate(ranks) if state.at == READY)
    return [*steps, *(Deliver(*link) for link in in_transit)]


def _of_callers(client: Client, run: RanksRun, random: Random, name: str) -> list[Op]:
    rank = random.choice((None, *range(run.profile.ranks)))
    ops: list[Op] = [Add(name, random.randint(1, 3), random.choice((1, 1, 2, 4)), rank=rank)]
    if live := [each for each in run.ranks.homes if client.is_open(each)]:
        ops.append(Abort(random.choice(live), hang_up=random.random() < 0.5))
    if run.ranks.pause:
        return ops
    if client.ledger.paused:
        return [*ops, random.choice((Resume(), Resume(), Pause()))]
    mode, clears = random.choice(PAUSE_MODES), random.random() < 0.3
    pause = random.choice(
        (Pause(mode, clears), Pause(mode, clears, generation=True), Pause(mode, sleep=True))
    )
    return [*ops, random.choice((pause, pause, pause, Resume(), ResetPrefixCache(clears)))]
