"""In the engine server: keep the current `Run`, and do to it what the supervisor has sent."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from conformance.invariants import output_isolation
from conformance.model.timeline import Rows
from conformance.run.run import Run

Action = Callable[[Run], Any]  # it is pickled, so it is made of what a module names


class Opening(NamedTuple):
    go_on: bool
    rows: Rows | None
    has_own_checks: bool


class Standing(NamedTuple):
    answer: Any  # of the last action
    stopped: bool
    reached: Counter[str]


def act(server: Any, opening: Opening | None, actions: Sequence[Action]) -> Standing:
    if opening:
        own_checks = server.ask if opening.has_own_checks else None
        server.kept = Run(
            server,
            server.empty,
            server.log,
            go_on=opening.go_on,
            rows=opening.rows,
            own_checks=own_checks,
        )
    run, answer = server.kept, None
    for action in actions:
        answer = action(run)
    return Standing(answer, run.stopped, run.reached)


def held(run: Run) -> list[tuple[str, int, int]]:
    """Each pool's name, what is held of it, and its capacity."""
    return [(pool.name, pool.held, pool.capacity) for pool in run.ledger.snapshot.pools]


def comparable(run: Run) -> list[output_isolation.Comparable]:
    return output_isolation.comparable(run.ledger, most=len(run.ledger.calls))
