"""An engine's pools, as they stand after a transition."""

from collections.abc import Mapping
from typing import NamedTuple

Units = tuple[int, ...]


class Pool(NamedTuple):
    """Cache blocks, Mamba slots, worker rows or offloaded chunks."""

    name: str
    table: str  # what vLLM calls the table of holders
    capacity: int
    free: Units | None  # None where vLLM keeps no free list
    holders: tuple[Mapping[str, Units], ...]  # for each cache group
    on_worker: bool = False  # released only when the worker is told
    for_running: bool = True  # each running request needs a unit of it
    keeps_preempted: bool = False
    shared: bool = False  # one unit may have several holders
    reserved: Units = ()
    deferred: Units = ()  # held by a pending copy or a deferred free
    free_count: int | None = None  # vLLM's own counter
    ref_counts: Mapping[int, int] | None = None  # those that are not zero
    rank: int | None = None  # of its worker, where there are several
    for_transfers: bool = False  # held by a request's stores and loads, which may outlast it

    @property
    def title(self) -> str:
        return self.name if self.rank is None else f"{self.name} of rank {self.rank}"

    @property
    def held(self) -> int:
        return len({unit for table in self.holders for units in table.values() for unit in units})


class Snapshot(NamedTuple):
    pools: tuple[Pool, ...]
    pending_finished: tuple[str, ...]
    pending_preempted: tuple[str, ...] = ()
    is_transferring: bool = False  # the scheduler awaits the end of a store or a load

    @property
    def slots(self) -> Pool:
        """The worker's own pool, which comes first."""
        return self.pools[0]
