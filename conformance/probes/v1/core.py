"""Watch V1's core and its workers, in whichever process the core runs."""

from collections.abc import Collection
from typing import Any

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from conformance.observation.events import EncoderCleared, Event
from conformance.observation.snapshot import Census, Snapshot, joined
from conformance.probes import census, request_tables
from conformance.probes.hooks import watch
from conformance.probes.v1 import shown, statistics
from conformance.probes.v1.blocks import BlockProbe
from conformance.probes.v1.connectors import SchedulerSide, probes_for
from conformance.probes.v1.encoder import EncoderProbe, room_for_images
from conformance.probes.v1.read_interval import Pace
from conformance.probes.v1.scheduler import SchedulerProbe
from conformance.probes.v1.worker import WorkerOptions
from conformance.probes.v1.workers import OwnWorker, WorkerProcesses

# A pool up to this size is read whole after every transition. Beside a model's step, that is cheap.
_SMALL_POOL, _SMALL_POOL_BESIDE_A_MODEL = 256, 2048


class CoreProbe:
    def __init__(self, core: Any, options: WorkerOptions, events: list[Event]) -> None:
        """The core must be empty. It keeps its own scheduler, and all else."""
        self._core, self._events, self._is_shown = core, events, options.is_shown
        self._small_pool = _SMALL_POOL_BESIDE_A_MODEL if options.computes else _SMALL_POOL
        executor = core.model_executor
        kind = WorkerProcesses if isinstance(executor, MultiprocExecutor) else OwnWorker
        self.workers = kind(executor, options, events)
        watch(executor, "reset_encoder_cache", before=lambda: events.append(EncoderCleared()))
        self.watch_scheduler()

    def watch_scheduler(self) -> None:
        """Again, whenever the core has been given another."""
        scheduler, emit = self._core.scheduler, self._events.append
        self._paces = for_blocks, for_connector = Pace(self._small_pool), Pace(self._small_pool)
        self._blocks = BlockProbe(scheduler, emit, for_blocks)
        self.scheduler = SchedulerProbe(scheduler, emit, self._blocks.holds)
        images = scheduler.encoder_cache_manager
        self._encoder = EncoderProbe(images) if room_for_images(scheduler) else None
        self._connector: SchedulerSide | None = None
        if scheduler.connector:
            probes = probes_for(self._core.vllm_config)
            self._connector = probes.SchedulerSide(scheduler, emit, for_connector)
        if statistics.are_kept(scheduler):
            statistics.watch_counts(scheduler, emit, self.scheduler.note_endings)
        if statistics.are_broadcast(self._core.vllm_config):
            statistics.watch_cache_events(scheduler, emit)
        if self._is_shown:
            shown.watch_all_that_leaves(scheduler, emit)

    def snapshot(self, whole: bool = False) -> Snapshot:
        for pace in self._paces if whole else ():
            pace.hasten()
        borrowed = self._connector.borrowed() if self._connector else ()
        pools = (*self.workers.pools(), self._blocks.pool(borrowed))
        if self._encoder:
            pools += (self._encoder.pool(),)
        if connector := self._connector:
            pools += connector.pools()
            return Snapshot(pools, *self.scheduler.pending(), connector.is_transferring)
        return Snapshot(pools, *self.scheduler.pending())

    def tables_holding(self, names: Collection[str], root: object = None) -> request_tables.Tables:
        """`root` is a front end that has the core in its own process."""
        own = request_tables.tables_holding(roots := (root or self._core,), names)
        # From 0.36.0, one that the host had no room for is offered until its blocks are reused.
        if offered := own.get("OffloadingConnectorScheduler._draining_req_ids"):
            own = request_tables.tables_holding(roots, set(names).difference(offered))
        return request_tables.joined((own, self.workers.tables_holding(names)))

    def census(self, *fronts: object) -> Census:
        roots = (*fronts, self._core, self._core.scheduler.kv_cache_manager.block_pool)
        return joined((self.workers.census(), census.census_of(roots)))
