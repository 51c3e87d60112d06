"""Turn vLLM's statistics, metrics and cache events into events of ours."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from conformance.observation.events import (
    Broadcast,
    CacheEvent,
    Counted,
    Event,
    FinishedStats,
    Logged,
    Lookups,
    Metrics,
)
from conformance.probes.hooks import watch
from conformance.probes.names import has

_Emit = Callable[[Event], None]
_LARGEST_POOL = 2048  # whose every cached key is read after each step


def are_observable() -> bool:
    """Earlier releases count other things, and say less in their events."""
    return has("SchedulerStats.num_kv_fetch_reqs_by_stage")


def are_kept(scheduler: Any) -> bool:
    return are_observable() and scheduler.kv_cache_manager.prefix_cache_stats is not None


def are_broadcast(config: Any) -> bool:
    events, caches = config.kv_events_config, config.cache_config.enable_prefix_caching
    return bool(are_observable() and events and events.enable_kv_cache_events and caches)


def watch_counts(scheduler: Any, emit: _Emit, note_endings: Callable[[], None]) -> None:
    def counted(stats: Any) -> None:
        note_endings()
        cache, drafts = stats.prefix_cache_stats, stats.spec_decoding_stats
        emit(
            Counted(
                stats.num_running_reqs,
                stats.num_waiting_reqs + stats.num_skipped_waiting_reqs,
                stats.kv_cache_usage,
                sum(stats.num_kv_fetch_reqs_by_stage.values()),
                stats.num_preempted_reqs if has("SchedulerStats.num_preempted_reqs") else None,
                _lookups(cache),
                Lookups(cache.preempted_requests, cache.preempted_queries, cache.preempted_hits),
                _lookups(stats.connector_prefix_cache_stats),
                drafts.num_draft_tokens if drafts else 0,
                drafts.num_accepted_tokens if drafts else 0,
            )
        )

    # So that the ledger knows whose drafts no longer count.
    watch(scheduler, "update_from_output", before=note_endings)
    watch(scheduler, "make_stats", after=counted)


def _lookups(stats: Any) -> Lookups:
    return Lookups(stats.requests, stats.queries, stats.hits) if stats else Lookups()


def logged(scheduler_stats: Any, iteration_stats: Any) -> Logged:
    if not iteration_stats:
        return Logged(0, 0, 0, ())
    prompts = iteration_stats.prompt_token_stats
    return Logged(
        iteration_stats.num_generation_tokens,
        prompts.total,
        prompts.computed + prompts.local_cache_hit + prompts.external_kv_transfer,
        tuple(map(_finished, iteration_stats.finished_requests)),
    )


def _finished(stats: Any) -> FinishedStats:
    return FinishedStats(
        stats.request_id,
        str(stats.finish_reason),
        stats.num_prompt_tokens,
        stats.num_generation_tokens,
        stats.num_preemptions,
        min(stats.queued_time, stats.prefill_time, stats.decode_time),
    )


def metrics_in(snapshot: Iterable[Any]) -> Metrics:
    sums: Counter[str] = Counter()
    for metric in snapshot:
        if type(metric).__name__ in ("Counter", "Gauge"):
            sums[metric.name] += metric.value
    return Metrics(dict(sums))


def watch_cache_events(scheduler: Any, emit: _Emit) -> None:
    pool, published = scheduler.kv_cache_manager.block_pool, list[CacheEvent]()
    last_keys: set[bytes] = set()

    def stepped(_: object) -> None:
        keys = pool.cached_block_hash_to_block._cache.keys()
        if pool.num_gpu_blocks > _LARGEST_POOL:
            emit(Broadcast(tuple(published), None))
        elif published or keys != last_keys:
            last_keys.clear()
            last_keys.update(keys)
            emit(Broadcast(tuple(published), frozenset(map(_as_announced, keys))))
        published.clear()

    def publishing(batch: Any) -> None:
        published.extend(map(_cache_event, batch.events))

    watch(scheduler.kv_event_publisher, "publish", before=publishing)
    watch(scheduler, "update_from_output", after=stepped)


def _as_announced(key: bytes) -> tuple[int, object]:
    own = kv_cache_utils.get_block_hash(key)
    return kv_cache_utils.get_group_id(key), kv_cache_utils.maybe_convert_block_hash(own)


def _cache_event(event: Any) -> CacheEvent:
    if isinstance(event, kv_events.AllBlocksCleared):
        return CacheEvent("cleared")
    medium = None if event.medium == kv_events.MEDIUM_GPU else str(event.medium)
    removal = CacheEvent("removed", medium, event.group_idx, tuple(event.block_hashes))
    if isinstance(event, kv_events.BlockRemoved):
        return removal
    return removal._replace(
        kind="stored",
        parent=event.parent_block_hash,
        tokens=tuple(event.token_ids),
        block_size=event.block_size,
    )
