"""The probe inside each worker. vLLM mixes `Extension` into a worker in another process."""

import runpy
from collections.abc import Callable, Collection
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from conformance.errors import EngineError
from conformance.observation.events import ConnectorRaised, Event, Executed, Failed
from conformance.observation.snapshot import Census, Pool
from conformance.probes import census, failures, request_tables
from conformance.probes.hooks import watch
from conformance.probes.names import has
from conformance.probes.v1.adapters import AdapterProbe
from conformance.probes.v1.connectors import WorkerSide, probes_for
from conformance.probes.v1.scheduler import execution


class WorkerOptions(NamedTuple):
    computes: bool
    slots_class: str | None = None  # a plugin's, in place of `_RunnerRows`
    prepare: Callable[[Any], None] | None = None  # what a driver does to each worker first
    is_shown: bool = False  # all that can be seen is, for a comparison of two builds


class _RunnerRows:
    """The rows of vLLM's GPU model runner."""

    def __init__(self, worker: Any) -> None:
        self._runner = worker.model_runner
        self._rows, self._config = self._runner.req_states, worker.vllm_config
        self._copy: object = None

    def is_as_it_was(self) -> bool:
        return self._tables() == self._copy

    def slots(self) -> tuple[int, dict[str, tuple[int, ...]], list[int]]:
        row_of, name_in, free = self._tables()
        self._copy = dict(row_of), dict(name_in), list(free)
        holders: dict[str, tuple[int, ...]] = {name: (row,) for name, row in row_of.items()}
        # A row that only the reverse table gives to a request is held all the same.
        for row, name in name_in.items():
            if row not in holders.get(name, ()):
                holders[name] = (*holders.get(name, ()), row)
        return self._rows.max_num_reqs, holders, free

    def reset(self) -> None:
        row_of, _, free = self._tables()
        for name in list(row_of):
            self._runner._remove_request(name)
        # Rows and memory as a new engine has them, so that a replay meets what the search met.
        free.sort()
        # An extensible cache's tensors span addresses that have no memory behind them.
        may_extend = has("CacheConfig.enable_extensible_kv_cache")
        if not (may_extend and self._config.cache_config.enable_extensible_kv_cache):
            with torch.inference_mode():
                for cache in self._runner.kv_caches:
                    cache.zero_()

    def _tables(self) -> tuple[dict[str, int], dict[int, str], list[int]]:
        rows = self._rows
        return rows.req_id_to_index, rows.index_to_req_id, rows.free_indices


class _PluginRows:
    """A plugin's probe, whose exceptions must not pass for vLLM's."""

    def __init__(self, name: str, worker: Any) -> None:
        self._name = name
        place, _, member = name.rpartition(":")
        try:
            kind = runpy.run_path(place)[member] if place.endswith(".py") else resolve_name(name)
        except (AttributeError, ImportError, KeyError, OSError, ValueError) as error:
            raise EngineError(f"cannot load the worker probe {name}: {error!r}") from error
        self._probe = kind(worker)

    def is_as_it_was(self) -> bool:
        return False

    def slots(self) -> Any:
        return self._call("slots")

    def reset(self) -> None:
        self._call("reset")

    def _call(self, method: str) -> Any:
        try:
            return getattr(self._probe, method)()
        except Exception as error:
            raise EngineError(f"{method}() of {self._name} raised {error!r}") from error


class RowProbe:
    def __init__(self, worker: Any, slots_class: str | None, rank: int | None) -> None:
        self._slots = _PluginRows(slots_class, worker) if slots_class else _RunnerRows(worker)
        self._table, self._rank = "the worker" if slots_class else "req_states", rank
        self._last: Pool | None = None
        self.reset = self._slots.reset

    def pool(self) -> Pool:
        if self._last and self._slots.is_as_it_was():
            return self._last
        capacity, holders, free = self._slots.slots()
        self._last = Pool(
            "worker rows",
            self._table,
            capacity,
            None if free is None else tuple(free),
            ({name: tuple(units) for name, units in holders.items()},),
            on_worker=True,
            rank=self._rank,
        )
        return self._last


class WorkerProbe:
    def __init__(
        self, worker: Any, options: WorkerOptions, emit: Callable[[Event], None], rank: int | None
    ) -> None:
        if options.prepare:
            options.prepare(worker)
        # Delivery is observed at the last stop before the slots that we know of.
        self._receiver = worker if options.slots_class else worker.model_runner
        self._rows = RowProbe(worker, options.slots_class, rank)

        def executing(decision: Any, *, dummy_run: bool = False) -> None:
            if not dummy_run:
                emit(execution(decision))

        watch(self._receiver, "execute_model", before=executing)
        self._adapters: AdapterProbe | None = None
        if options.computes and worker.vllm_config.lora_config and not options.slots_class:
            self._adapters = AdapterProbe(worker.model_runner, rank)
        self._transfers: WorkerSide | None = None
        self._worker = worker
        if worker.vllm_config.kv_transfer_config:
            probes = probes_for(worker.vllm_config)
            self._transfers = probes.WorkerSide(worker.model_runner, options.computes, emit)

    def reset(self) -> None:
        if self._transfers:
            self._transfers.reset()
        if self._adapters:
            self._adapters.reset()
        self._rows.reset()

    def pools(self) -> tuple[Pool, ...]:
        return (self._rows.pool(), *([self._adapters.pool()] if self._adapters else ()))

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        return request_tables.tables_holding((self._receiver,), names)

    def census(self) -> Census:
        runner = self._worker.model_runner
        # The runner of `sim` is ours, and these parts of it are vLLM's.
        parts = self._transfers and runner.kv_connector, vars(runner).get("late_interaction")
        return census.census_of((self._receiver, *parts))


class Report(NamedTuple):
    """What one worker has been sent since it was last asked, and what it holds."""

    executions: list[Executed]
    failure: Failed | EngineError | None
    pools: tuple[Pool, ...]
    raised: list[ConnectorRaised]


class Extension:
    """Its methods are called through `collective_rpc`, and their names must be new to a worker."""

    rank: int

    def conformance_watch(self, options: WorkerOptions) -> None:
        events: list[Any] = []
        self._conformance_events = events
        self._conformance_probe = WorkerProbe(self, options, events.append, self.rank)
        # vLLM tells the core of an exception on one rank alone, and only logs the others.
        for method in ("execute_model", "sample_tokens"):
            failures.note_those_of(self, method, events.append)

    def conformance_reset(self) -> None:
        self._conformance_probe.reset()
        self._conformance_events.clear()

    def conformance_report(self) -> Report:
        events = list(self._conformance_events)
        # A failure is told again and again, since the core may lose the report that first has it.
        failed = [event for event in events if isinstance(event, Failed | EngineError)]
        self._conformance_events[:] = failed[:1]
        return Report(
            [event for event in events if isinstance(event, Executed)],
            next(iter(failed), None),
            self._conformance_probe.pools(),
            [event for event in events if isinstance(event, ConnectorRaised)],
        )

    def conformance_tables(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        return self._conformance_probe.tables_holding(names)

    def conformance_census(self) -> Census:
        return self._conformance_probe.census()
