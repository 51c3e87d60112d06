"""Watch vLLM's offloading to host memory: the scheduler's side of it, and a worker's."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from conformance.observation.events import Event, Loaded, Moment, Moved
from conformance.observation.snapshot import Pool, Units
from conformance.probes.hooks import watch
from conformance.probes.names import has, whichever
from conformance.probes.v1.read_interval import Pace

_PLAIN = {"cpu_bytes_to_use", "eviction_policy", "offload_prompt_only", "sync_load_budget_bytes"}


def is_observable() -> bool:
    """Earlier releases hand a worker its transfers in other ways."""
    return has("v1.kv_offload.pointer_utils")


def room_for_blocks(scheduler: Any) -> int:
    """0 if an option may keep it from storing or loading some of a prompt's blocks."""
    config = scheduler.vllm_config.kv_transfer_config
    is_plain = config.kv_role == "kv_both" and _PLAIN.issuperset(config.kv_connector_extra_config)
    return int(scheduler.connector.connector_scheduler.manager._num_chunks) * is_plain


def stores_tails(scheduler: Any) -> bool:
    return bool(scheduler.connector.connector_scheduler.config.supports_partial_tail)


class SchedulerSide:
    def __init__(self, scheduler: Any, emit: Callable[[Event], None], pace: Pace) -> None:
        self._connector, self._pace = scheduler.connector.connector_scheduler, pace
        self._counted: dict[int, int] = {}
        self._last: Pool | None = None
        self._table = whichever("OffloadingConnectorScheduler", "_job_statuses", "_jobs")
        self._chunks: dict[int, Any] = {}

        def made(chunks: list[Any]) -> None:
            self._chunks.update((chunk.chunk_id, chunk) for chunk in chunks)

        def freeing(*, chunk: Any) -> None:
            self._chunks.pop(chunk.chunk_id, None)

        def told(_: object, output: Any) -> None:
            if (transfers := output.kv_connector_output) and transfers.finished_recving:
                for name in sorted(transfers.finished_recving):
                    emit(Loaded(name, name in transfers.failed_recving))

        watch(scheduler, "update_from_output", before=told)
        manager = self._connector.manager
        watch(manager, "_allocate_chunks", after=made)
        watch(manager, "_free_chunk", before=freeing)
        watch(manager, "reset_cache", before=lambda: self._chunks.clear())

    @property
    def is_transferring(self) -> bool:
        return bool(self._connector.has_pending_push_work())

    def borrowed(self) -> Units:
        return ()

    def pools(self) -> tuple[Pool, ...]:
        """Only a transfer holds a chunk. One that is merely cached is free."""
        manager = self._connector.manager
        holders: dict[str, Units] = defaultdict(tuple)
        for job in getattr(self._connector, self._table).values():
            chunks = (manager._policy.get(key) for key in job.keys)
            holders[job.req_id] += tuple(chunk.chunk_id for chunk in chunks if chunk)
        capacity = manager._num_chunks
        free_count = manager._get_num_free_chunks() + manager._num_evictable_cache_chunks
        touched = frozenset(self._counted).union(*holders.values())
        counts = self._counts(touched)
        # If vLLM's own count disagrees, something else has changed too.
        if is_whole := self._pace.is_due(capacity) or free_count != capacity - len(counts):
            counts = self._counts(self._chunks)
        self._counted = counts
        pool = Pool(
            "offloaded chunks",
            "the table of jobs",
            capacity,
            tuple([u for u in (range(capacity) if is_whole else touched) if u not in counts]),
            (dict(holders),),
            for_running=False,
            shared=True,
            free_count=free_count,
            ref_counts=counts,
            for_transfers=True,
            looked_at=None if is_whole else touched,
        )
        self._last = self._last if pool == self._last else pool
        return (self._last or pool,)

    def _counts(self, units: Iterable[int]) -> dict[int, int]:
        """A chunk that is being written counts -1."""
        chunks = filter(None, map(self._chunks.get, units))
        return {chunk.chunk_id: abs(chunk.ref_cnt) for chunk in chunks if chunk.ref_cnt}


class WorkerSide:
    """A transfer has moved its blocks once vLLM knows that it is over."""

    def __init__(self, runner: Any, computes: bool, emit: Callable[[Event], None]) -> None:
        self._emit, self._runner_side = emit, runner.kv_connector
        self._connector = runner.kv_connector.kv_connector.connector_worker
        self._ordered: dict[int, tuple[Any, int]] = {}
        # Each queue runs its transfers in order.
        self._queues: dict[str, list[int]] = {"store": [], "load": [], "expedited load": []}
        self._executions, self._moment = 0, Moment.FIRST

        def loading(job: int, *, expedited: bool = False) -> None:
            self._queues["expedited load" if expedited else "load"].append(job)

        def seen_over(results: list[Any]) -> None:
            failed = {result.job_id for result in results if not result.success}
            self._move({result.job_id for result in results}, waited=False, failed=failed)

        def reaching(moment: Moment) -> Callable[..., None]:
            return lambda *_, **__: setattr(self, "_moment", moment)

        copier = self._connector.worker
        watch(runner, "execute_model", before=self._executing)
        if computes:
            watch(runner, "update_requests", after=reaching(Moment.AFTER_ZEROING))
            watch(runner.model_state, "preprocess_state", after=reaching(Moment.AFTER_STATE_COPY))
        watch(copier, "submit_store", before=lambda job: self._queues["store"].append(job))
        watch(copier, "submit_load", before=loading)
        # From 0.36.0 the model may wait in place of the host.
        for waiting in ("wait", "make_compute_wait"):
            if has(f"OffloadingWorker.{waiting}"):
                watch(copier, waiting, after=lambda _, jobs: self._move(jobs, waited=True))
        watch(copier, "get_finished", after=seen_over)

    def reset(self) -> None:
        connector = self._connector
        connector._unsubmitted_store_jobs.clear()
        connector.worker.wait(set(self._ordered))
        connector.get_finished(set())
        connector.take_failed_recving()
        connector.build_connector_worker_meta()
        if has("ActiveKVConnector._held_results"):
            self._runner_side._held_results.clear()
        self._ordered.clear()

    def _executing(self, decision: Any, *, dummy_run: bool = False) -> None:
        if not dummy_run:
            self._executions, self._moment = self._executions + 1, Moment.FIRST
            orders = decision.kv_connector_metadata
            for number, job in (orders.store_jobs | orders.load_jobs).items():
                self._ordered[number] = job, self._executions

    def _move(self, over: Collection[int], waited: bool, failed: Collection[int] = ()) -> None:
        for kind, queue in self._queues.items():
            while any(each in over for each in queue):
                job, ordered_in = self._ordered.pop(number := queue.pop(0))
                stores = kind == "store"
                # A runner that computes nothing is taken to wait at the right moment.
                earliest = Moment.FIRST if stores else Moment.AFTER_ZEROING
                moment = max(earliest, self._moment) if waited else Moment.AFTER_MODEL
                specs = (job.src_spec, job.dst_spec) if stores else (job.dst_spec, job.src_spec)
                pairs = tuple(_pairs(*specs, self._connector.spec.blocks_per_chunk))
                self._emit(
                    Moved(stores, pairs, moment, self._executions - ordered_in, number in failed)
                )


def _pairs(on_device: Any, on_host: Any, per_chunk: int) -> Iterator[tuple[int, int]]:
    """Each cache group starts a chunk of its own, and its first block may lie inside that."""
    blocks, chunks = iter(on_device.block_ids.tolist()), iter(on_host.block_ids.tolist())
    for size, first in zip(on_device.group_sizes, on_device.block_indices, strict=True):
        for index in range(first, first + size):
            if index == first or index % per_chunk == 0:
                chunk = next(chunks)
            yield next(blocks), chunk * per_chunk + index % per_chunk
