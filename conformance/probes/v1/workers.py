"""The core's view of its workers: one in its own process, or several in others."""

import signal
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from conformance.errors import EngineError
from conformance.observation import snapshot
from conformance.observation.events import Event, Executed, Failed
from conformance.observation.snapshot import Census, Pool
from conformance.probes import failures
from conformance.probes.hooks import watch
from conformance.probes.request_tables import Tables, joined
from conformance.probes.v1.worker import Report, WorkerOptions, WorkerProbe

# Keeps an execution's place among the core's events, until the workers have been asked about it.
_SENT = Executed((), ())
_MOST_UNREAD = 16


class OwnWorker:
    def __init__(self, executor: Any, options: WorkerOptions, events: list[Event]) -> None:
        self._probe = WorkerProbe(executor.driver_worker.worker, options, events.append, None)
        self.reset, self.tables_holding = self._probe.reset, self._probe.tables_holding
        self.pools, self.census = self._probe.pools, self._probe.census

    def failure(self) -> Failed | None:
        return None


class WorkerProcesses:
    def __init__(self, executor: Any, options: WorkerOptions, events: list[Event]) -> None:
        self._executor, self._events = executor, events
        self._processes = [worker.proc for worker in executor.workers]
        self._call("conformance_watch", options)
        watch(executor, "execute_model", before=lambda: events.append(_SENT))

    def reset(self) -> None:
        self._call("conformance_reset")

    def tables_holding(self, names: Collection[str]) -> Tables:
        return joined(self._call("conformance_tables", names))

    def census(self) -> Census:
        return snapshot.joined(self._call("conformance_census"))

    def pools(self) -> tuple[Pool, ...]:
        """Also completes the events with what the workers have seen."""
        reports: list[Report] = self._call("conformance_report")
        places = [place for place, event in enumerate(self._events) if event is _SENT]
        by_execution = zip_longest(*(report.executions for report in reports))
        for place in places:
            self._events[place] = _on_all(next(by_execution, ()))
        for rank, report in enumerate(reports):
            if isinstance(report.failure, EngineError):
                raise report.failure
            self._events += report.raised
            if report.failure:
                self._events.append(_on_rank(report.failure, rank))
                break
        return tuple(pool for report in reports for pool in report.pools)

    def failure(self) -> Failed | None:
        """What went wrong in a worker, of which the core's own exception says little."""
        for rank, process in enumerate(self._processes):
            # vLLM asks the others to leave once one has gone.
            if process.exitcode not in (None, 0, -signal.SIGTERM):
                return _on_rank(failures.exited(process.exitcode, "a worker"), rank)
        if not self._executor.is_failed and all(p.exitcode is None for p in self._processes):
            self._ask_past_unread_replies()
        noted = [event for event in self._events if isinstance(event, Failed)]
        self._events[:] = [e for e in self._events if e is not _SENT and e not in noted]
        return noted[0] if noted else None

    def _ask_past_unread_replies(self) -> None:
        """Once a rank has failed, vLLM leaves the later ranks' replies for the next calls."""
        for _ in range(_MOST_UNREAD):
            with suppress(RuntimeError, AttributeError):
                self.pools()
                return

    def _call(self, method: str, *arguments: object) -> list[Any]:
        return list(self._executor.collective_rpc(method, args=arguments))


def _on_all(on_ranks: Sequence[Executed | None]) -> Executed:
    told = tuple(each.finished if each else () for each in on_ranks)
    first = next(filter(None, on_ranks), Executed((), ()))
    return first._replace(finished=tuple(sorted(set().union(*told))), told_to_ranks=told)


def _on_rank(failure: Failed, rank: int) -> Failed:
    return failure._replace(rank=rank)
