"""What a V1 front end keeps besides its requests: adapters, images, and its loggers."""

from collections.abc import Callable
from typing import Any

from vllm.lora.request import LoRARequest

from conformance.observation.events import Event, Shown
from conformance.observation.plain import as_plain
from conformance.probes.hooks import watch
from conformance.probes.v1 import statistics
from conformance.trace.ops import Add, LoadAdapter


class Adapters:
    """Each ID stands for what was last loaded under it, as in a server's table of models."""

    def __init__(self) -> None:
        self.loaded: dict[int, LoadAdapter] = {}

    def load(self, op: LoadAdapter) -> Any:
        replaces = op.identity != self.loaded.get(op.adapter, LoadAdapter(op.adapter)).identity
        self.loaded[op.adapter] = op
        return _request(op, **{"load_inplace": True} if replaces else {})

    def routing_of(self, add: Add) -> dict[str, object]:
        """The arguments that every way of adding a request takes."""
        own = self.loaded.get(add.adapter) or LoadAdapter(add.adapter)
        return {"priority": add.priority, "lora_request": _request(own) if add.adapter else None}

    def forget(self) -> list[int]:
        """The IDs that vLLM is to forget too, since they are no longer what they stood for."""
        loaded, self.loaded = self.loaded, {}
        return [number for number, op in loaded.items() if op != LoadAdapter(number)]


def usual_adapter(number: int) -> Any:
    """In place of whatever has that ID."""
    return _request(LoadAdapter(number), load_inplace=True)


def _request(op: LoadAdapter, **options: bool) -> Any:
    name, weights = op.identity
    return LoRARequest(name, op.adapter, lora_path=f"adapter-{weights}", **options)


def watch_loggers(loggers: Any, emit: Callable[[Event], None], is_shown: bool) -> None:
    def recording(*, scheduler_stats: Any, iteration_stats: Any, mm_cache_stats: Any) -> None:
        emit(statistics.logged(scheduler_stats, iteration_stats))
        if is_shown:
            running = scheduler_stats and scheduler_stats.running_lora_adapters
            given = {"iteration": iteration_stats, "images": mm_cache_stats, "adapters": running}
            emit(Shown("statistics", {name: as_plain(each) for name, each in given.items()}))

    if statistics.are_observable():
        watch(loggers, "record", before=recording)
