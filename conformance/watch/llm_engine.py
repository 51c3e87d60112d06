"""Watch V1's `LLMEngine`, which `vllm.LLM` drives, with its core in this process.

Each add, step, abort and reset of the prefix cache is one transition. Not followed: pausing and
sleeping. An engine that has failed is watched no further, since it may have stopped half-way.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from conformance.check.monitor import Monitor
from conformance.check.violations import Violation, ViolationFilter
from conformance.observation.calls import (
    STEP,
    AbortRequests,
    AddRequest,
    EngineCall,
    ResetPrefixCache,
)
from conformance.observation.events import Called, Event, Failed, Observation
from conformance.observation.facts import RequestFacts
from conformance.probes import failures
from conformance.probes.hooks import watch
from conformance.probes.outputs import OutputProbe
from conformance.probes.request_tables import Tables
from conformance.probes.v1.core import CoreProbe
from conformance.probes.v1.facts import facts_of
from conformance.probes.v1.profile import profile_of
from conformance.probes.v1.worker import WorkerOptions


class WatchedEngine:
    def __init__(self, engine: Any, report: Callable[[Violation], None]) -> None:
        """The engine must have had no request yet. Each violation is reported once."""
        self.transitions = 0
        self._engine, self._report, self._reported = engine, report, ViolationFilter()
        self._events: list[Event] = []
        self._adding: tuple[str, int] = "", 1  # the client's ID, and its children
        self._has_failed = False
        core = engine.engine_core.engine_core
        self._probe = CoreProbe(core, WorkerOptions(computes=True), self._events)
        self._probe.scheduler.facts_of = self._facts_of
        self._outputs = OutputProbe(self._events)
        self._monitor = Monitor(profile_of(core), self._probe.snapshot())
        for method, before, after in (
            ("add_request", self._add, self._returned),
            ("step", self._step, self._stepped),
            ("abort_request", self._abort, self._returned),
            ("reset_prefix_cache", self._reset, self._returned),
        ):
            failures.note_those_of(engine, method, self._raised)
            watch(engine, method, before=before, after=after)

    def _begin(self, call: EngineCall) -> None:
        self._events[:] = [Called(call)]

    def _add(self, request_id: str, _: object, params: Any) -> None:
        self._adding = request_id, params.n
        self._begin(AddRequest())

    def _facts_of(self, request: Any) -> RequestFacts:
        request_id, children = self._adding
        facts = facts_of(request)._replace(id=request_id, n=children)
        self._outputs.expect(request_id, facts.outputs)
        return facts

    def _step(self) -> None:
        self._begin(STEP)

    def _stepped(self, outputs: Iterable[Any]) -> None:
        self._outputs.note(outputs, are_pooled=False)
        for output in outputs:
            if output.finished:
                self._outputs.forget(output.request_id)
        self._returned(None)

    def _abort(self, request_ids: Iterable[str], *, internal: bool = False) -> None:
        if internal:
            known = self._monitor.ledger.latest_request
            request_ids = [known[name].call.facts.id for name in request_ids if name in known]
        self._begin(AbortRequests(ids := tuple(request_ids)))
        for request_id in ids:
            self._outputs.forget(request_id)

    def _reset(self, force: bool = False, offloaded: bool = False) -> None:
        self._begin(ResetPrefixCache(force, offloaded))

    def _returned(self, _: object) -> None:
        self._probe.scheduler.note_endings()
        self._observe(is_sound=True)

    def _raised(self, failure: Failed | Exception) -> None:
        if isinstance(failure, Exception):
            raise failure
        # An input that was turned down before any probe fired leaves an engine fit to go on.
        is_refusal = self._events == [Called(AddRequest())]
        self._events.append(failure)
        self._observe(is_sound=is_refusal)

    def _observe(self, is_sound: bool) -> None:
        if self._has_failed:
            return
        self.transitions += 1
        self._has_failed = not is_sound
        snapshot = self._probe.snapshot() if is_sound else None
        found = self._monitor.observe(Observation(tuple(self._events), snapshot))
        found += self._monitor.forget_settled(self._tables_holding)
        for violation in self._reported.only_new(found):
            self._report(violation)

    def _tables_holding(self, names: Collection[str]) -> Tables:
        return self._probe.tables_holding(names, self._engine)
