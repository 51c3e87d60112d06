"""The supervisor's handle on a `Run`. A hang or a crash of the engine is a sighting like any other.

What is queued goes to the engine server with the next call, or ahead of it, so an example takes one
round trip.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from operator import methodcaller
from typing import Any

from conformance.check.invariants import no_crash
from conformance.check.transition import sort_of
from conformance.check.violations import Signature, Violation
from conformance.errors import EngineLost
from conformance.extensions import ADDED
from conformance.findings.timeline import Row
from conformance.observation.events import Failed
from conformance.process.supervisor.remote_call import IN_THE_RUN
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server, plugin_invariants
from conformance.run.fatal_calls import Hazards
from conformance.run.in_engine_server import Action, Opening, Tracing
from conformance.run.line_tracer import Line
from conformance.run.record import Attempt, Record
from conformance.run.run import Run
from conformance.run.timeline import Rows
from conformance.run.transcript import Moment
from conformance.trace.ops import Op, as_call


class Handle(Record):
    """It empties the engine, and is of no more use once anything else has used that."""

    def __init__(
        self,
        engine: SupervisedEngine,
        *,
        go_on: bool = False,
        rows: Rows | None = None,
        tracing: Tracing | None = None,
    ) -> None:
        super().__init__()
        engine.reset()
        self.profile = engine.profile
        self.stopped = False
        self.reached: Counter[str] = Counter()
        self.lines: list[Line] = []  # that no earlier run in its process was seen to run
        self.moments: list[Moment] = []  # where the engine is to be compared with another
        self.hazards = Hazards()
        self._engine = engine
        self._opening: Opening | None = Opening(
            go_on, rows, bool(ADDED.invariants), engine.target.is_shown, tracing
        )
        self._has_rows = rows is not None
        self._queued: list[Action] = []
        self._is_gone = self._is_ahead = False

    def queue(self, action: Action) -> None:
        self._queued.append(action)

    def send_ahead(self) -> None:
        """Let the engine begin on what is queued. A plugin's checks could not be answered.

        Only a run's first message goes ahead: the engine is then reading, so sending cannot block.
        """
        if self._opening and not ADDED.invariants:
            self._engine.visit_ahead(in_engine_server.act_ahead, self._opening, self._queued)
            self._opening, self._queued, self._is_ahead = None, [], True

    def call(self, action: Action | None = None) -> Any:
        """Do what is queued, and then this. Gives its answer, or None if the engine was lost."""
        actions, self._queued = [*self._queued, *filter(None, [action])], []
        if self._is_gone or not (actions or self._is_ahead):
            return None
        self._is_ahead = False
        opening, self._opening, self.attempt = self._opening, None, None
        try:
            answer, self.stopped, self.reached, self.hazards, lines, moments = self._engine.visit(
                self.take, _own_checks, in_engine_server.act, opening, actions
            )
        except EngineLost as lost:
            self._is_gone = self.stopped = True
            if lost.during != IN_THE_RUN or not self.attempt:
                raise
            self._note_loss(self.attempt, lost.failure)
            return None
        self.lines += lines
        self.moments += moments
        return answer

    def play(self, ops: Iterable[Op], until: Signature | None = None) -> None:
        """With `until`, only as far as the operation that shows it."""
        self.call(partial(Run.play, ops=tuple(ops), until=until))

    def apply(self, op: Op) -> None:
        self.play([op])

    def settle(self) -> None:
        self.call(methodcaller("settle"))

    def fail(self, violation: Violation) -> None:
        self.call(partial(Run.fail, violation=violation))

    def _note_loss(self, attempt: Attempt, failure: Failed) -> None:
        op, circumstance, culprits = attempt
        if self._has_rows and len(self.rows) == self.transitions - 1:
            self.rows.append(_unfinished(op, self.rows[-1] if self.rows else None))
        self.note([no_crash.in_transition(as_call(op), failure, circumstance, culprits)])


def _own_checks(row: Row) -> list[Violation]:
    return list(plugin_invariants.check(row))


def _unfinished(op: Op, before: Row | None) -> Row:
    row = before or Row(op, "", False, (), (), (), (), ())
    lanes = tuple(lane._replace(computed=0) for lane in row.lanes)
    return row._replace(op=op, sort=sort_of(as_call(op)), delivered=(), lanes=lanes)
