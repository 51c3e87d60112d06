"""For a comparison of two builds: all that the scheduler sends, whatever its fields are."""

from collections.abc import Callable
from typing import Any

from conformance.observation.events import Event, Shown
from conformance.observation.plain import as_plain
from conformance.probes.hooks import watch

_LARGEST_POOL = 2048  # of which it is shown which blocks are cached


def watch_all_that_leaves(scheduler: Any, emit: Callable[[Event], None]) -> None:
    blocks = scheduler.kv_cache_manager.block_pool.blocks

    def show(what: str) -> Callable[[Any], None]:
        return lambda value: emit(Shown(what, as_plain(value)))

    def answered(outputs: Any) -> None:
        emit(Shown("core output", as_plain(list(outputs.values()))))
        if len(blocks) <= _LARGEST_POOL:
            cached = [block.block_id for block in blocks if block.block_hash is not None]
            emit(Shown("cached blocks", tuple(cached)))

    watch(scheduler, "schedule", after=show("decision"))
    watch(scheduler, "update_from_output", after=answered)
    watch(scheduler.kv_event_publisher, "publish", before=show("cache events"))
