"""In the engine server: keep the current `Run`, and do to it what the supervisor has sent."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from conformance.check.invariants import output_isolation
from conformance.run.fatal_calls import Hazards, Situation
from conformance.run.novelty import Explorer, Novelty
from conformance.run.pair import PairRun
from conformance.run.request_costs import Bill, bill_of
from conformance.run.run import LoneRun, Run
from conformance.run.timeline import Rows
from conformance.trace.ops import STEP, Op, Step

Action = Callable[[Run], Any]  # it is pickled, so it is made of what a module names


class Exploring(NamedTuple):
    search: str  # no other has this name
    root: str
    more_files: tuple[str, ...]
    traces_branches: bool


class Opening(NamedTuple):
    go_on: bool
    rows: Rows | None
    has_own_checks: bool
    exploring: Exploring | None = None


class Standing(NamedTuple):
    answer: Any  # of the last action
    stopped: bool
    reached: Counter[str]
    found: dict[Novelty, int]
    hazards: Hazards


def act(server: Any, opening: Opening | None, actions: Sequence[Action]) -> Standing:
    if opening:
        own_checks = server.ask if opening.has_own_checks else None
        exploring = opening.exploring
        server.kept = (PairRun if server.profile.pairing else Run)(
            server,
            server.empty,
            server.log,
            go_on=opening.go_on,
            rows=opening.rows,
            own_checks=own_checks,
            explorer=exploring and _explorer(server, exploring),
            traces_branches=bool(exploring and exploring.traces_branches),
        )
    run, answer = server.kept, None
    for action in actions:
        answer = action(run)
    found = run.explorer.found if run.explorer else {}
    return Standing(answer, run.stopped, run.reached, found, run.hazards)


def avoid(run: Run, situations: frozenset[Situation]) -> None:
    run.hazards.avoided = situations


def _explorer(server: Any, exploring: Exploring) -> Explorer:
    """One serves all of a search's examples in this process, so that it tells only what is new."""
    search, root, more_files, _ = exploring
    if server.lasting[0] != search:
        server.lasting = search, Explorer(root, more_files)
    explorer: Explorer = server.lasting[1]
    explorer.begin()
    return explorer


def serve(run: Run, ops: Sequence[Op]) -> None:
    """For a log that may have no end. Time passes in steps only while there is work."""
    for op in ops:
        if not isinstance(op, Step):
            run.apply(op)
            continue
        for _ in range(op.times):
            if run.stopped or not run.ledger.runnable:
                break
            run.apply(STEP)
            run.forget_settled()


def bill(run: Run, ops: Sequence[Op] = ()) -> Bill | None:
    """Once these are played and all has ended, unless the run has an error."""
    run.play(ops)
    run.settle()
    return None if run.stopped else bill_of(run.ledger)


def held(run: Run) -> list[tuple[str, int, int]]:
    """Each pool's name, what is held of it, and its capacity."""
    return [(pool.name, pool.held, pool.capacity) for pool in run.ledger.snapshot.pools]


def comparable(run: Run) -> list[LoneRun]:
    return list(map(run.lone_run, output_isolation.comparable(run.ledger, len(run.ledger.calls))))
