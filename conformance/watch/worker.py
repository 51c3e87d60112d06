"""Watch one worker, against the decisions that it is sent. It needs nothing from the core."""

from collections.abc import Collection
from functools import partial
from typing import Any

from conformance.check.invariants import INVARIANTS
from conformance.observation import calls, events
from conformance.observation.events import Event
from conformance.observation.facts import FINAL, OPAQUE, RequestFacts
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Snapshot
from conformance.probes import request_tables
from conformance.probes.v1.adapters import AdapterProbe
from conformance.probes.v1.facts import NO_LIMIT
from conformance.probes.v1.scheduler import execution, outline_of_execution
from conformance.probes.v1.worker import RowProbe
from conformance.watch import WORKER, checks
from conformance.watch.guard import Leaving
from conformance.watch.reporter import reporter

_OTHERS = set(INVARIANTS) - {"slot-count", "single-free", "no-crash", "request-records"}
# Only its rows are modelled, and what it may be sent is the scheduler's watcher's to judge.
_PROFILE = Profile(1, NO_LIMIT, 0, 0, 0, 0, 0, (), frozenset(), "finished_req_ids")


class WatchedWorker:
    def __init__(self, worker: Any) -> None:
        self._runner = runner = worker.model_runner
        rank = worker.rank if worker.vllm_config.parallel_config.world_size > 1 else None
        self._rows = RowProbe(worker, None, rank)
        has_adapters = "lora_manager" in vars(runner)
        self._adapters = AdapterProbe(runner, rank) if has_adapters else None
        self._last = self._snapshot()
        self._checks = checks.Checks(_PROFILE, self._last, _OTHERS, self._tables, WORKER)
        self._live: set[str] = set()
        self._has_failed, self._reporter = False, reporter()

    def executing(self, decision: Any) -> Leaving | None:
        if self._has_failed:
            return None
        told = [name for name in decision.finished_req_ids if name in self._live]
        self._live.difference_update(told)
        stale = self._last._replace(is_stale=True)
        if told:
            endings: list[Event] = [events.Ended(name, "stop") for name in told]
            endings += [events.Output(name, 0, (), "stop", True) for name in told]
            sent = events.Executed(tuple(told), ())
            self._checks.observe(calls.STEP, [*endings, events.Deciding(), sent], stale)
        for new in decision.scheduled_new_reqs:
            if new.req_id not in self._live:
                self._live.add(new.req_id)
                self._checks.observe(_added(new), [events.Admitted(new.req_id)], stale, (0,))
        preempted = self._live.intersection(decision.preempted_req_ids or ())
        reads = self._checks.is_reading_due()
        if not (reads or preempted or decision.scheduled_new_reqs):
            return self._gone_on
        sent = (execution if reads else outline_of_execution)(decision)._replace(finished=())
        seen: list[Event] = [events.Deciding(), *map(events.Preempted, preempted), sent]
        return partial(self._executed, seen, reads)

    def _gone_on(self, _: object, error: Any) -> None:
        """A step that moves no row tells nothing, unless it fails."""
        if error:
            self._executed([events.Deciding()], False, None, error)

    def _executed(self, seen: list[Event], reads: bool, _: object, error: Any) -> None:
        self._has_failed = bool(error)
        if isinstance(error, Exception):
            self._checks.observe(calls.STEP, [*seen, checks.failure_from(error)], None)
        elif not error:
            self._last = self._snapshot() if reads else self._last._replace(is_stale=True)
            self._checks.observe(calls.STEP, seen, self._last)
        self._reporter.count("steps of a worker that were checked")
        self._reporter.save_if_due()

    def _snapshot(self) -> Snapshot:
        adapters = (self._adapters.pool(),) if self._adapters else ()
        return Snapshot((self._rows.pool(), *adapters), ())

    def _tables(self, names: Collection[str]) -> request_tables.Tables:
        runner = self._runner
        return request_tables.tables_holding((runner,), names, but_for=(runner.kv_connector,))


def _added(new: Any) -> calls.AddRequest:
    adapter = new.lora_request.lora_int_id if new.lora_request else 0
    facts = RequestFacts(new.req_id, 1, NO_LIMIT, outputs=FINAL, adapter=adapter, params=OPAQUE)
    return calls.AddRequest(facts)
