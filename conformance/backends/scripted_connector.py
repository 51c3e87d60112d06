"""A KV connector whose every choice is the trace's, and that keeps to vLLM's base class.

It stands for a store or a peer that has whatever prefix a request says. A load writes zeros,
and the shadow memory takes its word that they are the right state.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from vllm.distributed import get_world_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from conformance.probes.names import has
from conformance.trace.ops import LATER, Add, Transfer


class Script(NamedTuple):
    """What the connector is to do for one request. It travels in `kv_transfer_params`."""

    id: str = ""
    remote: int = 0
    load: str = LATER
    unsure: int = 0
    bad_block: int | None = None
    sends: bool = False


def params_for(add: Add) -> dict[str, object]:
    return {"kv_transfer_params": {name: getattr(add, name) for name in Script._fields}}


class _Load(NamedTuple):
    name: str
    is_async: bool
    bad_blocks: frozenset[int]
    blocks: list[list[int]]  # of each cache group


@dataclass
class _Orders(KVConnectorMetadata):
    loads: list[_Load] = field(default_factory=list)
    ends: list[tuple[str, int, bool]] = field(default_factory=list)  # on which rank, and failing


class ScriptedConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._ranks = range(vllm_config.parallel_config.world_size)
        # With experts, the world has the workers of every data-parallel engine.
        is_worker = role is KVConnectorRole.WORKER
        self._rank = get_world_group().rank % len(self._ranks) if is_worker else None
        self._block = vllm_config.cache_config.block_size
        # Earlier releases keep a group's block size in its spec.
        groups, is_own = kv_cache_config.kv_cache_groups, has("KVCacheGroup.block_size")
        specs = (each if is_own else each.kv_cache_spec for each in groups)
        self._block_sizes = [spec.block_size for spec in specs]
        self._is_one_table = len(kv_cache_config.kv_cache_groups) == 1
        self._has_state = kv_cache_config.has_mamba_layers
        option = partial(vllm_config.kv_transfer_config.get_from_extra_config, default=False)
        self._promises_frees, self._fails_to_the_end = (
            option("promises_frees"),
            option("fails_to_the_end"),
        )
        self._computes = vllm_config.load_config.device != "meta"
        self._caches: dict[str, Any] = {}
        self.forget()

    def forget(self) -> None:
        self._scripts: dict[str, Script] = {}
        self._had_locally: dict[str, int] = {}
        # The client's ID of each, and the ranks that have yet to be told to end it.
        self._under_way: dict[str, tuple[str, set[int]]] = {}
        self._orders = _Orders()
        # On a worker:
        self._loading: dict[str, _Load] = {}
        self._sent: set[str] = set()
        self._results = KVConnectorTransferResults()
        self._bad_blocks: set[int] = set()

    def end(self, op: Transfer) -> None:
        """The workers learn of it with the next step."""
        for name, (of, ranks) in self._under_way.items():
            for rank in [each for each in ranks if of == op.id and op.rank in (None, each)]:
                ranks.remove(rank)
                self._orders.ends.append((name, rank, op.fails))

    # In the scheduler.

    def has_pending_block_frees(self) -> bool:
        """A transfer of a request that has ended gives its blocks back."""
        return bool(self._promises_frees and self._under_way.keys() - self._scripts.keys())

    def may_load_async(self, request: Any) -> bool:
        script = self._script_of(request)
        return bool(script.remote) and script.load == LATER

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        script = self._script_of(request)
        if script.unsure:
            self._scripts[request.request_id] = script._replace(unsure=script.unsure - 1)
            return None, False
        is_async = script.load == LATER
        # After a later load vLLM goes back a token. A state cannot, and from 0 it would ask again.
        may_have_all = is_async and not self._has_state and request.num_tokens > 1
        most = request.num_tokens - (not may_have_all)
        tokens = max(0, min(script.remote, most) - num_computed_tokens)
        self._had_locally[request.request_id] = num_computed_tokens
        return tokens, is_async and tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not num_external_tokens:
            return
        name, script = request.request_id, self._script_of(request)
        is_async, bad = script.load == LATER, []
        # With several groups only a whole request can fail, and only in a later load.
        if script.bad_block is not None and (self._is_one_table or is_async):
            start = self._had_locally[name]
            end = -(-(start + num_external_tokens) // self._block)
            loaded = list(filter(None, blocks.get_block_ids()[0][start // self._block : end]))
            bad = loaded[script.bad_block :][: None if self._fails_to_the_end else 1]
        if bad:
            self._scripts[name] = script._replace(remote=0)
        if is_async:
            self._under_way[name] = script.id, set(self._ranks)
        groups = zip(self._block_sizes, blocks.get_block_ids(), strict=True)
        filled = [table[self._had_locally[name] // size :] for size, table in groups]
        self._orders.loads.append(_Load(name, is_async, frozenset(bad), filled))

    def build_connector_meta(self, scheduler_output: object) -> _Orders:
        orders, self._orders = self._orders, _Orders()
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        for name in connector_output.failed_recving & self._scripts.keys():
            self._scripts[name] = self._scripts[name]._replace(remote=0)
        for names in (connector_output.finished_recving, connector_output.finished_sending):
            for name in names or ():
                self._under_way.pop(name, None)

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, None]:
        name, script = request.request_id, self._script_of(request)
        del self._scripts[name]
        self._had_locally.pop(name, None)
        # One report frees an ended request's blocks, so a load that is under way rules out a send.
        keeps = script.sends and name not in self._under_way
        if keeps:
            self._under_way[name] = script.id, set(self._ranks)
        return keeps, None

    def request_finished_all_groups(self, request: Any, block_ids: object) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def _script_of(self, request: Any) -> Script:
        given = request.kv_transfer_params or {}
        return self._scripts.setdefault(request.request_id, Script(**given))

    # On a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._caches = kv_caches if self._computes else {}

    def _write(self, load: _Load) -> None:
        """What another kind of layer has left in a block may not even be a number."""
        config = self._kv_cache_config
        for group, blocks in zip(config.kv_cache_groups, load.blocks, strict=True):
            for cache in (self._caches[name] for name in self._caches.keys() & group.layer_names):
                rows = len(cache) // config.num_blocks
                for block in filter(None, blocks):
                    cache[block * rows : (block + 1) * rows].zero_()

    def start_load_kv(self, forward_context: object, **_: object) -> None:
        orders = self._get_connector_metadata()
        for load in orders.loads:
            self._write(load)
            if load.is_async:
                self._loading[load.name] = load
            else:
                self._bad_blocks |= load.bad_blocks
        for name, rank, fails in orders.ends:
            if rank == self._rank:
                self._end_here(name, fails)

    def _end_here(self, name: str, fails: bool) -> None:
        if (load := self._loading.pop(name, None)) is None:
            self._sent.add(name)
            return
        self._results.finished_recving.add(name)
        if fails or (load.bad_blocks and not self._is_one_table):
            self._results.failed_recving.add(name)
        else:
            self._bad_blocks |= load.bad_blocks

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results, self._results = self._results, KVConnectorTransferResults()
        results.finished_sending, self._sent = self._sent, set()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A load at once is over when it starts."""

    def save_kv_layer(self, *_: object, **__: object) -> None:
        """A send begins only once its request has ended."""

    def wait_for_save(self) -> None:
        """So no step waits for one."""
