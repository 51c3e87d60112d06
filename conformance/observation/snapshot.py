"""An engine's pools, as they stand after a transition."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

Units = tuple[int, ...]
ADAPTER_SLOTS = "adapter slots"


def adapter_name(number: int) -> str:
    """As a holder of those."""
    return f"adapter {number}"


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
    # In a large pool, the units that `free` and `ref_counts` speak of. None for all.
    looked_at: frozenset[int] | None = None
    of_requests: bool = True  # otherwise its holders are adapters, which may stay
    borrowed: Units = ()  # held by a connector's own references

    @property
    def title(self) -> str:
        return self.name if self.rank is None else f"{self.name} of rank {self.rank}"

    @property
    def held(self) -> int:
        return len(set(self.holdings()))

    def holdings(self) -> Iterator[int]:
        """Each unit, as often as a request holds it."""
        return chain.from_iterable([units for table in self.holders for units in table.values()])

    def is_as(self, other: "Pool") -> bool:
        """As far as both were read."""
        if self.looked_at is None and other.looked_at is None:
            return self == other
        unread: dict[str, Any] = {"free": None, "ref_counts": None, "looked_at": None}
        return self._replace(**unread) == other._replace(**unread)


class Snapshot(NamedTuple):
    pools: tuple[Pool, ...]
    pending_finished: Collection[str]
    pending_preempted: tuple[str, ...] = ()
    is_transferring: bool = False  # the scheduler awaits the end of a store or a load
    is_stale: bool = False  # its pools were not read, and are those of an earlier one

    @property
    def slots(self) -> Pool:
        """The worker's own pool, which comes first."""
        return self.pools[0]

    @property
    def blocks(self) -> Pool:
        """The scheduler's pool that running requests draw on."""
        for pool in self.pools:
            if pool.for_running and not pool.on_worker:
                return pool
        raise LookupError("this engine has no blocks")

    def is_as(self, other: "Snapshot") -> bool:
        return (
            self[1:] == other[1:]
            and len(self.pools) == len(other.pools)
            and all(map(Pool.is_as, self.pools, other.pools))
        )


class Held(NamedTuple):
    """What one of vLLM's containers or gauges holds."""

    size: int
    is_cache: bool  # it may fill up, so long as a reset of the caches empties it
    within: frozenset[str] = frozenset()  # the containers through which it was reached

    def plus(self, other: "Held") -> "Held":
        size, is_cache, within = other
        return Held(self.size + size, self.is_cache or is_cache, self.within | within)


Census = Mapping[str, Held]  # by `Class.attribute`


def joined(parts: Iterable[Census]) -> Census:
    whole: dict[str, Held] = {}
    for name, held in chain.from_iterable(part.items() for part in parts):
        whole[name] = whole[name].plus(held) if name in whole else held
    return whole
