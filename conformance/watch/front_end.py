"""Watch a front end for its exceptions, and for records that it keeps of ended requests."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from conformance.check.invariants import no_crash, request_records
from conformance.check.monitor import REMEMBERED
from conformance.observation import calls
from conformance.probes import request_tables
from conformance.watch import FRONT_END, checks, spool
from conformance.watch.guard import Leaving
from conformance.watch.reporter import reporter


class WatchedFrontEnd:
    """It keeps no reference to its `OutputProcessor`, whose engine ends with its last one."""

    def __init__(self) -> None:
        # By the engine's ID: the client's, and that of the parent if it has one.
        self._live: dict[str, tuple[str, ...]] = {}
        self._ended: list[tuple[str, ...]] = []

    def adding(
        self,
        _: Any,
        request: Any,
        prompt: object = None,
        parent_req: Any = None,
        *__: Any,
        **___: Any,
    ) -> None:
        # A session ends in ways of its own.
        if not request.resumable:
            parent = (parent_req.request_id,) if parent_req else ()
            self._live[request.request_id] = (request.external_req_id, *parent)

    def processing(self, processor: Any, engine_core_outputs: Any, *_: Any, **__: Any) -> Leaving:
        ended = [each.request_id for each in engine_core_outputs if each.finish_reason is not None]
        # It stops a request itself when that meets a stop string.
        return _unless_it_fails(
            calls.STEP, lambda done: self._end(processor, [*ended, *done.reqs_to_abort])
        )

    def aborting(self, processor: Any, *_: Any, **__: Any) -> Leaving:
        return _unless_it_fails(calls.AbortRequests(()), partial(self._end, processor))

    def _end(self, processor: Any, names: Iterable[str]) -> None:
        self._ended += [(name, *self._live.pop(name)) for name in names if name in self._live]
        if len(self._ended) >= 2 * REMEMBERED:
            due, self._ended = self._ended[:-REMEMBERED], self._ended[-REMEMBERED:]
            # A client may use an ID again, and a parent has several children.
            in_use = set(self._live).union(*self._live.values(), *self._ended)
            sessions = (state.external_req_id for state in processor.request_states.values())
            in_use.update(name for name in sessions if not any(name in each for each in due))
            tables = request_tables.tables_holding((processor,), set().union(*due) - in_use)
            reporter().report(request_records.kept_in(tables, str), FRONT_END)


def _unless_it_fails(op: calls.EngineCall, done: Callable[[Any], None]) -> Leaving:
    def leave(result: Any, error: BaseException | None) -> None:
        if not error:
            done(result)
        # A test sees the exception itself, and may have asked for it.
        elif isinstance(error, Exception) and not spool.current_test():
            crash = no_crash.in_transition(op, checks.failure_from(error), "", ())
            reporter().report([crash], FRONT_END)

    return leave
