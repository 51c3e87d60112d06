"""Feedback from the abstract states that examples reach.

An engine serves on while its examples meet states that the search has seldom seen, and is retired
early once they do not. Some examples open with the operations that led an earlier one to such a
state, and go on from there in another way.
"""

import os
from collections import Counter
from collections.abc import Hashable
from random import Random

from conformance.invariants.ledger import Ledger
from conformance.observation import Setup
from conformance.run import Run
from conformance.trace.ops import Op

_RARE = 2  # examples
_LONGEST_OPENING = 40
MODE = os.environ.get("GUIDE", "")


class Guide:
    def __init__(self, random: Random) -> None:
        self.random = random
        self._examples_with: Counter[Hashable] = Counter()
        self._setup: Setup | None = None
        self._openings: list[tuple[Op, ...]] = []
        self._states: dict[Hashable, int] = {}  # of this example, and after how many operations
        self._opening = 0

    def open(self, run: Run, setup: Setup) -> None:
        if setup != self._setup:
            self._setup, self._openings = setup, []
        states = self._states = {}
        run.on_transition = lambda: states.setdefault(_abstract(run.ledger), len(run.ops))
        opening = self._openings.pop() if self._openings and "o" in MODE else ()
        self._opening = len(opening)
        for op in opening:
            run.apply(op)

    def close(self, run: Run) -> float:
        """How much of its engine's time each of the example's steps uses up."""
        seen = self._examples_with
        rare = [(seen[state], at) for state, at in self._states.items() if seen[state] < _RARE]
        seen.update(self._states.keys())
        usable = [(times, at) for times, at in rare if self._opening < at <= _LONGEST_OPENING]
        if usable and not any(
            each.violation.severity == "error" for each in run.sightings.values()
        ):
            self._openings.append(tuple(run.ops[: min(usable)[1]]))
        if "e" not in MODE:
            return 1.0
        return 0.25 if rare else 2.0


def _abstract(ledger: Ledger) -> Hashable:
    last = ledger.last
    return (
        type(last.op),
        frozenset([request.phase for request in ledger.unsettled]),
        frozenset([(request.preempted_while, request.reached > 0) for request in last.preempted]),
        frozenset([(request.ended_by, request.ended_while) for request in last.ended]),
        frozenset(
            [
                (
                    work.start > 0,
                    work.start % ledger.profile.block_size > 0,
                    ledger.latest_request[work.name].preemptions > 0,
                )
                for work in last.work
                if work.tokens
            ]
        ),
        min(len(last.work), 2),
    )
