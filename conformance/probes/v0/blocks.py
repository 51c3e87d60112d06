"""Watch and read V0's block manager, of which the supported releases have two designs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from conformance.errors import Unsupported
from conformance.observation.events import Acquired, Event, Released
from conformance.observation.snapshot import Pool, Units
from conformance.probes.hooks import caller, first_of, watch

BLOCKS, SWAP = "cache blocks", "swap blocks"
_Emit = Callable[[Event], None]
_FREEING = ("free", "_free_block", "decr")


class _Blocks:
    """Subclasses say where a design keeps its free lists, counts and tables."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._capacity = {
            BLOCKS: manager.num_total_gpu_blocks,
            SWAP: manager.num_total_cpu_blocks,
        }
        self._has_swapped = False
        watch(manager, "swap_out", before=self._swapping)

    def _swapping(self, *_: object) -> None:
        self._has_swapped = True

    def holds(self, sequence: int) -> bool:
        return sequence in self._manager.block_tables

    def pools(self, names: Mapping[int, str]) -> list[Pool]:
        # Swap space is large and seldom used, so it is read only once it has been.
        holders: dict[str, dict[str, Units]] = {BLOCKS: {}, SWAP: {}}
        for sequence, table in self._manager.block_tables.items():
            for pool, unit in self._located(table):
                name = names[sequence]
                holders[pool][name] = (*holders[pool].get(name, ()), unit)
        return [
            Pool(
                pool,
                "block_tables",
                self._capacity[pool],
                self._free(pool),
                (holders[pool],),
                for_running=pool == BLOCKS,
                keeps_preempted=pool == SWAP,
                # The sequences of one request share their prompt's blocks.
                shared=True,
                ref_counts=self._counts(pool),
            )
            for pool in ((BLOCKS, SWAP) if self._has_swapped else (BLOCKS,))
        ]

    def _located(self, table: Any) -> Iterable[tuple[str, int]]:
        raise NotImplementedError

    def _free(self, pool: str) -> Units:
        raise NotImplementedError

    def _counts(self, pool: str) -> dict[int, int]:
        raise NotImplementedError


class _CountOnBlock(_Blocks):
    """Each block is an object that carries its own reference count."""

    def __init__(self, manager: Any, emit: _Emit) -> None:
        super().__init__(manager)
        self._emit = emit
        self._allocators = {BLOCKS: manager.gpu_allocator, SWAP: manager.cpu_allocator}
        self._all = {pool: list(each.free_blocks) for pool, each in self._allocators.items()}
        for allocator in self._allocators.values():
            watch(allocator, "allocate", after=lambda block, *_, **__: self._acquired([block]))
            watch(allocator, "free", before=self._releasing)
        # These two take references without going through an allocator.
        watch(manager, "fork", before=self._forking)
        watch(manager, "_swap_block_table", before=self._swapping_table)

    def _acquired(self, blocks: Iterable[Any]) -> None:
        for pool, unit in self._located(blocks):
            self._emit(Acquired(pool, (unit,)))

    def _releasing(self, block: Any) -> None:
        for pool, unit in self._located([block]):
            self._emit(Released(pool, (unit,), caller(_FREEING)))

    def _forking(self, parent: Any, _: object) -> None:
        self._acquired(self._manager.block_tables.get(parent.seq_id, ()))

    def _swapping_table(self, table: Any, _: object, __: object, moved: Mapping[Any, Any]) -> None:
        self._acquired(moved[block] for block in table if block in moved)

    def _located(self, table: Any) -> Iterable[tuple[str, int]]:
        return [(BLOCKS if b.device.name == "GPU" else SWAP, b.block_number) for b in table]

    def _free(self, pool: str) -> Units:
        return tuple([block.block_number for block in self._allocators[pool].free_blocks])

    def _counts(self, pool: str) -> dict[int, int]:
        return {b.block_number: b.ref_count for b in self._all[pool] if b.ref_count}


class _CountInAllocator(_Blocks):
    """Blocks are numbers, the swap space's following the device's, counted by an allocator."""

    def __init__(self, manager: Any, emit: _Emit) -> None:
        super().__init__(manager)
        self._emit = emit
        by_device = {d.name: each for d, each in manager.block_allocator._allocators.items()}
        self._allocators = {BLOCKS: by_device["GPU"], SWAP: by_device["CPU"]}
        self._first = {BLOCKS: 0, SWAP: self._capacity[BLOCKS]}
        for allocator in self._allocators.values():
            watch(allocator._refcounter, "incr", before=self._acquiring)
            watch(allocator._refcounter, "decr", before=self._releasing)

    def _place(self, number: int) -> tuple[str, int]:
        pool = BLOCKS if number < self._first[SWAP] else SWAP
        return pool, number - self._first[pool]

    def _acquiring(self, number: int) -> None:
        pool, unit = self._place(number)
        self._emit(Acquired(pool, (unit,)))

    def _releasing(self, number: int) -> None:
        pool, unit = self._place(number)
        self._emit(Released(pool, (unit,), caller(_FREEING)))

    def _located(self, table: Any) -> Iterable[tuple[str, int]]:
        return map(self._place, table.physical_block_ids)

    def _free(self, pool: str) -> Units:
        first = self._first[pool]
        return tuple([number - first for number in self._allocators[pool]._free_block_indices])

    def _counts(self, pool: str) -> dict[int, int]:
        counts = self._allocators[pool]._refcounter._refcounts
        return {number - self._first[pool]: count for number, count in counts.items() if count}


class _NoBlocks:
    """A model with no attention layer has nothing to page."""

    def holds(self, sequence: int) -> bool:
        return False

    def pools(self, names: Mapping[int, str]) -> list[Pool]:
        return []


Blocks = _Blocks | _NoBlocks


def watch_blocks(manager: Any, emit: _Emit) -> Blocks:
    if type(manager).__name__ == "PlaceholderBlockSpaceManager":
        return _NoBlocks()
    if manager.enable_caching:
        raise Unsupported("cannot observe V0's blocks with prefix caching")
    if first_of(manager, "gpu_allocator", "block_allocator") == "gpu_allocator":
        return _CountOnBlock(manager, emit)
    return _CountInAllocator(manager, emit)
