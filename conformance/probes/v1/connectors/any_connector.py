"""Watch any connector through vLLM's base class alone: what it is asked, and what it answers."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from conformance.errors import EngineError
from conformance.observation.events import (
    Announced,
    ConnectorRaised,
    Event,
    Failed,
    Filling,
    HandedOver,
    LookedUp,
    Reported,
    Shortened,
)
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.observation.snapshot import Pool, Units
from conformance.probes import failures, request_tables
from conformance.probes.hooks import watch, watch_items
from conformance.probes.names import has
from conformance.probes.v1.read_interval import Pace

_ON_SCHEDULER = (
    "on_new_request",
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
    "update_connector_output",
    "request_finished",
    "register_finished_partial_tail",
    "reset_cache",
)
_ON_WORKER = (
    "handle_preemptions",
    "bind_connector_metadata",
    "start_load_kv",
    "wait_for_layer_load",
    "save_kv_layer",
    "wait_for_save",
    "get_transfer_results",
    "get_block_ids_with_load_errors",
    "build_connector_worker_meta",
)
_KEPT_AS = {"kv_caches_dict": "kv_caches_by_layer"}


def is_observable() -> bool:
    """Earlier releases have no way to say that a request's load has failed."""
    return has("distributed.kv_transfer.kv_connector.v1.base.KVConnectorTransferResults")


def _note_exceptions(
    connector: Any, methods: tuple[str, ...], emit: Callable[[Event], None]
) -> None:
    def note(method: str, failure: Failed | EngineError) -> None:
        if isinstance(failure, Failed):
            emit(ConnectorRaised(type(connector).__name__, method, failure))

    request_tables.enter_package_of(type(connector))
    for method in methods:
        failures.note_those_of(connector, method, partial(note, method))


class SchedulerSide:
    def __init__(self, scheduler: Any, emit: Callable[[Event], None], pace: Pace) -> None:
        self._scheduler, self._emit = scheduler, emit
        connector = self._connector = scheduler.connector
        self._lookup: tuple[str, int, bool] = ("", 0, False)
        self._keeps_tail = False
        self._depth = self._prompt = 0
        self._borrowed: Counter[int] = Counter()
        is_for_groups = isinstance(connector, base.SupportsHMA)
        finished = "request_finished_all_groups" if is_for_groups else "request_finished"
        self._methods = (*_ON_SCHEDULER, finished) if is_for_groups else _ON_SCHEDULER
        _note_exceptions(connector, self._methods, emit)
        watch(connector, "on_new_request", before=self._arriving, after=self._arrived)
        watch(connector, "get_num_new_matched_tokens", after=self._looked_up)
        watch(connector, "update_state_after_alloc", before=self._allocated)
        watch(connector, finished, after=self._finished)
        watch(connector, "register_finished_partial_tail", after=self._offered_tail)
        watch(scheduler, "update_from_output", before=self._told)
        watch(connector, "update_connector_output", after=self._told_of_sends)
        self._watch_borrowing(scheduler.kv_cache_manager.block_pool)

    @property
    def is_transferring(self) -> bool:
        return bool(self._borrowed or self._connector.has_pending_push_work())

    def pools(self) -> tuple[Pool, ...]:
        return ()

    def borrowed(self) -> Units:
        return tuple(self._borrowed.elements())

    def _arriving(self, request: Any) -> None:
        self._prompt = request.num_prompt_tokens

    def _arrived(self, _: object, request: Any) -> None:
        if request.num_prompt_tokens < self._prompt:
            self._emit(Shortened(request.request_id, request.num_prompt_tokens))

    def _looked_up(self, answer: tuple[int | None, bool], request: Any, had: int) -> None:
        tokens, is_async = answer
        self._lookup = request.request_id, had, is_async
        self._emit(LookedUp(request.request_id, request.num_tokens - had, tokens, is_async))

    def _allocated(self, request: Any, blocks: Any, tokens: int) -> None:
        name, had, is_async = self._lookup
        if tokens and name == request.request_id:
            known = tuple(request.all_token_ids[: had + tokens])
            table = tuple(map(tuple, blocks.get_block_ids()))
            self._emit(Filling(name, known, had, table, is_async))

    def _offered_tail(self, keeps: bool) -> None:
        self._keeps_tail = keeps

    def _finished(self, answer: tuple[bool, object], request: Any, blocks: Any) -> None:
        groups = blocks if isinstance(blocks, tuple) else (blocks,)
        units = tuple(unit for group in groups for unit in group if unit)
        self._emit(HandedOver(request.request_id, bool(answer[0] or self._keeps_tail), units))
        self._keeps_tail = False

    def _told(self, decision: object, output: Any) -> None:
        if not (told := output.kv_connector_output):
            return
        bad, cache = told.invalid_block_ids, self._scheduler.kv_cache_manager
        holding = [
            name
            for name in (self._scheduler.requests if bad else ())
            if not all(map(bad.isdisjoint, cache.get_block_ids(name)))
        ]
        parts = told.finished_recving, (), told.failed_recving, bad, holding
        if any(parts):
            self._emit(Reported(*(tuple(sorted(part or ())) for part in parts)))

    def _told_of_sends(self, _: object, told: Any) -> None:
        """A worker may report a send early, if its scheduler's side holds that back until due."""
        if told.finished_sending:
            self._emit(Reported((), tuple(sorted(told.finished_sending)), (), (), ()))

    def _watch_borrowing(self, pool: Any) -> None:
        """The base class lets a connector take references of its own to blocks."""

        def within(change: int) -> Callable[..., None]:
            return lambda *_, **__: setattr(self, "_depth", self._depth + change)

        def units_of(blocks: Any) -> Counter[int]:
            return Counter(block.block_id for block in blocks if not block.is_null)

        def taking(blocks: Any) -> None:
            if self._depth:
                self._borrowed += units_of(blocks)

        def freeing(blocks: list[Any]) -> None:
            if self._depth:
                self._borrowed -= units_of(blocks)

        for method in self._methods:
            watch(self._connector, method, before=within(1), after=within(-1))
        watch(pool, "touch", before=taking)
        watch(pool, "get_new_blocks", after=taking)
        watch_items(pool, "free_blocks", before=freeing)


class WorkerSide:
    def __init__(self, runner: Any, computes: bool, emit: Callable[[Event], None]) -> None:
        self._runner, self._emit = runner, emit
        self._is_used = False
        self._watch()

    def reset(self) -> None:
        """Nothing tells how to empty a connector but ours, so any other is made anew."""
        if type(self._connector).__name__ == SCRIPTED_CONNECTOR:
            self._connector.forget()
        elif self._is_used:
            self._make_anew()
            self._watch()
        self._is_used = True

    def _make_anew(self) -> None:
        """By the calls that vLLM makes as it starts, in their order."""
        runner, kind = self._runner, type(self._runner.kv_connector)
        config = runner.kv_connector.vllm_config
        # The runner keeps each argument under that argument's name, but for one.
        names = inspect.signature(kind).parameters
        arguments = {name: getattr(runner, _KEPT_AS.get(name, name)) for name in names}
        kv_transfer.ensure_kv_transfer_shutdown()
        with set_current_vllm_config(config):
            kv_transfer.ensure_kv_transfer_initialized(config, self._connector._kv_cache_config)
            runner.kv_connector = kind(**arguments)
            if has("KVConnectorBase_V1.on_kv_cache_ready"):
                runner.kv_connector.kv_connector.on_kv_cache_ready()

    def _watch(self) -> None:
        self._connector = self._runner.kv_connector.kv_connector
        _note_exceptions(self._connector, _ON_WORKER, self._emit)
        watch(self._connector, "get_transfer_results", after=self._announcing)

    def _announcing(self, results: Any) -> None:
        if names := results.finished_recving | results.finished_sending:
            self._emit(Announced(tuple(sorted(names))))
