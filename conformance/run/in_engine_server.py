"""In the engine server: keep the current `Run`, and do to it what the supervisor has sent."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from conformance.check.invariants import returns_to_rest
from conformance.errors import BadInput, Unsupported
from conformance.observation.clients import Sent
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Census
from conformance.run.fatal_calls import Hazards, Situation
from conformance.run.line_tracer import Line, LineTracer
from conformance.run.pair import PairRun
from conformance.run.ranks import RanksRun
from conformance.run.run import LoneRun, Run, needs
from conformance.run.timeline import Rows
from conformance.run.transcript import Moment
from conformance.trace.ops import STEP, Add, Op, Step, renamed

Action = Callable[[Run], Any]  # it is pickled, so it is made of what a module names


class Tracing(NamedTuple):
    search: str  # no other has this name
    root: str
    changed: Mapping[str, Collection[int]]
    only_changed: bool


class Opening(NamedTuple):
    go_on: bool
    rows: Rows | None
    has_own_checks: bool
    is_shown: bool = False
    tracing: Tracing | None = None


class Standing(NamedTuple):
    answer: Any  # of the last action
    stopped: bool
    reached: Counter[str]
    hazards: Hazards
    # Since the last call.
    lines: list[Line]
    moments: list[Moment]


def act(server: Any, opening: Opening | None, actions: Sequence[Action]) -> Standing:
    answer, run = act_ahead(server, opening, actions), server.kept
    lines = server.lasting[1].take_new() if server.lasting[1] else []
    moments, run.moments = run.moments or [], None if run.moments is None else []
    return Standing(answer, run.stopped, run.reached, run.hazards, lines, moments)


def act_ahead(server: Any, opening: Opening | None, actions: Sequence[Action]) -> Any:
    if opening:
        tracing = opening.tracing
        server.kept = _kind_of_run(server.profile)(
            server,
            server.empty,
            server.log,
            go_on=opening.go_on,
            rows=opening.rows,
            own_checks=server.ask if opening.has_own_checks else None,
            is_shown=opening.is_shown,
            apply=tracing and _tracer(server, tracing).tracing(server.apply, tracing.only_changed),
        )
    run, answer = server.kept, None
    for action in actions:
        answer = action(run)
    return answer


def _kind_of_run(profile: Profile) -> type[Run]:
    return PairRun if profile.pairing else RanksRun if profile.ranks > 1 else Run


def avoid(run: Run, situations: frozenset[Situation]) -> None:
    run.hazards.avoided = situations


def _tracer(server: Any, tracing: Tracing) -> LineTracer:
    """One serves all of a search's examples in this process, so that it tells only what is new."""
    if server.lasting[0] != tracing.search:
        server.lasting = tracing.search, LineTracer(tracing.root, tracing.changed)
    tracer: LineTracer = server.lasting[1]
    return tracer


def play_if_able(run: Run, ops: Sequence[Op]) -> bool:
    """For operations that were made on another engine. True if one could not be applied."""
    with suppress(BadInput, Unsupported):
        run.play(ops)
        return False
    run.stopped = True
    return True


def repeat(
    run: Run, ops: Sequence[Op], suspects: Collection[str]
) -> tuple[list[Census], Census] | None:
    """The census at the start and after each round, and then after a reset of the caches."""
    rounds = [run.census_when_empty]
    while len(rounds) <= returns_to_rest.ROUNDS:
        play_if_able(run, [renamed(op, lambda name: f"{len(rounds)}:{name}") for op in ops])
        run.come_to_rest()
        rounds.append({} if run.stopped else run.census())
        if not any(name in suspects for name in returns_to_rest.moving(rounds)):
            return None
    return rounds, run.census(after_reset=True)


def calm_hits(run: Run, ops: Sequence[Op]) -> dict[str, int]:
    """Operations for a connector are left out, on an engine that has none."""
    features = run.profile.features
    plain = (replace(op, unsure=0, sends=False) if isinstance(op, Add) else op for op in ops)
    play_if_able(run, [op for op in plain if isinstance(op, Add) or features.issuperset(needs(op))])
    run.settle()
    return run.ledger.reuse.calm.hits if run.ledger.reuse else {}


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


def held(run: Run) -> list[tuple[str, int, int]]:
    """Each pool's name, what is held of it, and its capacity."""
    return [(pool.name, pool.held, pool.capacity) for pool in run.ledger.snapshot.pools]


def comparable(run: Run) -> list[LoneRun]:
    return run.lone_runs(most=len(run.adds))


def sent(run: Run) -> list[Sent]:
    return run.sent
