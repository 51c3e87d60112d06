"""Watch V1's core and its workers, in whichever process the core runs."""

from collections.abc import Callable, Collection
from typing import Any

from conformance.engines import tables
from conformance.engines.v1.probes.blocks import snapshot
from conformance.engines.v1.probes.offloading import ChunkProbe
from conformance.engines.v1.probes.scheduler import SchedulerProbe
from conformance.engines.v1.probes.worker import WorkerOptions
from conformance.engines.v1.probes.workers import OwnWorker, WorkerProcesses
from conformance.observation.events import Event
from conformance.observation.snapshot import Snapshot


class CoreProbe:
    def __init__(
        self,
        core: Any,
        new_scheduler: Callable[[], Any],
        options: WorkerOptions,
        events: list[Event],
    ) -> None:
        self._core, self._new_scheduler, self._events = core, new_scheduler, events
        executor = core.model_executor
        kind = WorkerProcesses if hasattr(executor, "workers") else OwnWorker
        self.workers = kind(executor, options, events)

    def reset(self) -> None:
        core = self._core
        while core.batch_queue:
            core.batch_queue.pop()[0].result()
        core.aborts_queue.queue.clear()
        core.num_executed_steps = 0
        core.scheduler.shutdown()
        core.scheduler = self._new_scheduler()
        self.workers.reset()
        self.scheduler = SchedulerProbe(core.scheduler, self._events.append)
        has_connector = core.scheduler.connector is not None
        self._chunks = ChunkProbe(core.scheduler, self._events.append) if has_connector else None
        self._events.clear()

    def snapshot(self) -> Snapshot:
        return snapshot(self._core.scheduler, self.workers.pools(), self._chunks)

    def tables_holding(self, names: Collection[str]) -> tables.Tables:
        own = tables.tables_holding((self._core,), names)
        return tables.joined((own, self.workers.tables_holding(names)))
