"""The operator's operations, as requests to the server."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.utils.counter import AtomicCounter

from conformance.drive.v1.front_state import Adapters
from conformance.trace.ops import (
    CallMethod,
    LoadAdapter,
    Op,
    Pause,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
)
from conformance.trace.surface import CALLS


class Request(NamedTuple):
    path: str
    body: Mapping[str, Any] | None = {}
    query: Mapping[str, object] = {}


def abort(ids: list[str]) -> Request:
    return Request("/abort_requests", {"request_ids": ids})


def request_for(op: Op, is_asleep: bool) -> Request | None:
    match op:
        case ResetPrefixCache():
            query = {"reset_running_requests": op.force, "reset_external": op.offloaded}
            return Request("/reset_prefix_cache", query=query)
        case Pause(sleep=True):
            return Request("/sleep", query={"level": op.level, "mode": op.mode})
        case Pause(generation=True):
            return Request("/pause", query={"mode": op.mode, "clear_cache": op.clear_cache})
        case Resume() if op.only:
            return Request("/wake_up", query={"tags": op.only})
        case Resume():
            return Request("/wake_up" if is_asleep else "/resume")
        case CallMethod() if (call := CALLS[op.method]).route:
            return Request(
                call.path, None if call.route.startswith("GET") else call.body, call.query
            )
    return None


class ServedAdapters:
    """The server's table of models. It has one ID for each name, so a trace cannot rename."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters, self._served = adapters, set[int]()

    def has(self, number: int) -> bool:
        return number in self._served

    def can_name(self, number: int) -> bool:
        return not self._adapters.loaded.get(number, LoadAdapter(number)).name

    def forget(self) -> None:
        self._served.clear()

    def change(self, op: LoadAdapter | RemoveAdapter, app: Any) -> Request | None:
        name, is_served = LoadAdapter(op.adapter).identity[0], self.has(op.adapter)
        self._served.discard(op.adapter)
        if isinstance(op, RemoveAdapter):
            return Request("/v1/unload_lora_adapter", {"lora_name": name}) if is_served else None
        if op.name:
            return None
        self._served.add(op.adapter)
        # So that it gives out the ID that the trace uses.
        app.state.openai_serving_models.lora_id_counter = AtomicCounter(op.adapter - 1)
        request = self._adapters.load(op)
        body = {"lora_name": name, "lora_path": request.lora_path}
        return Request("/v1/load_lora_adapter", body | {"load_inplace": request.load_inplace})
