"""Watch V1's block pool, and read it as it stands.

A pool that has not changed is shown as the same object. Of a large one, only the blocks that were
taken, released or put in a table are read after every transition, and the rest at intervals.
"""

from collections.abc import Callable, Iterable
from itertools import compress
from operator import attrgetter
from typing import Any

from conformance.observation.events import Acquired, Event, Evicted, Published, Released
from conformance.observation.snapshot import Pool, Units
from conformance.probes.hooks import caller, watch, watch_items
from conformance.probes.v1.read_interval import Pace

_BLOCKS = "cache blocks"
_CACHING = ("cache_", "_cache_")
_Reading = tuple[Units, dict[int, int], frozenset[int] | None]  # free, counts, and looked at
_count_of = attrgetter("ref_cnt")


def managers_of(scheduler: Any) -> Any:
    """One for each cache group."""
    return scheduler.kv_cache_manager.coordinator.single_type_managers


def _ids(blocks: Iterable[Any]) -> Units:
    return tuple([block.block_id for block in blocks if not block.is_null])


class _Tables:
    """One cache group's block tables. A copy of them tells at little cost which have changed."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager
        self.holders: dict[str, Units] = {}
        self._copy: dict[str, list[Any]] = {}

    @property
    def now(self) -> Any:
        return self.manager.req_to_blocks

    def read(self, touched: set[int]) -> bool:
        """Whether they have changed. Adds the blocks that joined or left one to `touched`."""
        now, copy = self.now, self._copy
        if now == copy:
            return False
        holders = self.holders = dict(self.holders)
        for name in copy.keys() - now.keys():
            del copy[name]
            touched.update(holders.pop(name, ()))
        for name, blocks in now.items():
            if blocks != copy.get(name):
                copy[name], was = list(blocks), holders.pop(name, ())
                units = _ids(blocks)
                if blocks:
                    holders[name] = units
                is_longer = units[: len(was)] == was
                touched.update(units[len(was) :] if is_longer else units + was)
        return True


class BlockProbe:
    def __init__(self, scheduler: Any, emit: Callable[[Event], None], pace: Pace) -> None:
        self._scheduler, self._emit, self._pace = scheduler, emit, pace
        self._pool = scheduler.kv_cache_manager.block_pool
        self._groups = [_Tables(manager) for manager in managers_of(scheduler)]
        self._touched: set[int] = set()
        self._last = Pool(_BLOCKS, "req_to_blocks", self._pool.num_gpu_blocks, (), ())
        self._whole: object = None  # what the last pool was made from, if it was read whole
        self._free: list[int] | set[int] = []  # only a large pool comes to need a set
        self._watch(self._pool)

    def ignore_contents(self) -> None:
        """From now on, tell only who takes and releases a block, and not what is cached."""
        for stop in self._of_contents:
            stop()

    def holds(self, name: str) -> bool:
        return any(group.now.get(name) for group in self._groups)

    def pool(self, borrowed: Units = ()) -> Pool:
        pool, last, touched = self._pool, self._last, self._touched
        deferred, free_count = self._deferred(), pool.get_num_free_blocks()
        has_changed = deferred != last.deferred or free_count != last.free_count
        has_changed |= borrowed != last.borrowed
        for group in self._groups:
            has_changed |= group.read(touched)
        found: _Reading | None
        if self._pace.is_due(last.capacity):
            found = self._read_whole(has_changed)
        elif has_changed or touched:
            touched.update(deferred, last.deferred)
            # A free count that these blocks do not explain means that others have changed too.
            found = self._read_touched(free_count) or self._read_whole(has_changed=True)
        else:
            return last
        touched.clear()
        if found:
            free, counts, looked_at = found
            self._last = Pool(
                last.name,
                last.table,
                last.capacity,
                free,
                tuple([group.holders for group in self._groups]),
                shared=pool.enable_caching,
                reserved=(pool.null_block.block_id,),
                deferred=deferred,
                free_count=free_count,
                ref_counts=counts,
                looked_at=looked_at,
                borrowed=borrowed,
            )
        return self._last

    def _deferred(self) -> Units:
        deferred = [block for _, blocks in self._scheduler.deferred_frees for block in blocks]
        for group in self._groups:
            for pair in group.manager._pending_cow_copies:
                deferred += pair
        return _ids(deferred) if deferred else ()

    def _read_whole(self, has_changed: bool) -> _Reading | None:
        blocks = self._pool.blocks
        free, counts = whole = self._free_list(), list(map(_count_of, blocks))
        if whole == self._whole and not has_changed:
            return None
        self._whole, self._free = whole, free
        in_use = dict(compress(enumerate(counts), counts))
        in_use.pop(self._pool.null_block.block_id, None)
        return tuple(free), in_use, None

    def _read_touched(self, free_count: int) -> _Reading | None:
        blocks = [self._pool.blocks[unit] for unit in self._touched]
        free = [block.block_id for block in blocks if _is_in_free_list(block)]
        if isinstance(self._free, list):
            self._free = set(self._free)
        self._free -= self._touched
        self._free.update(free)
        self._whole = None
        if len(self._free) != free_count:
            return None
        counts = {block.block_id: _count_of(block) for block in blocks if _count_of(block)}
        return tuple(free), counts, frozenset(self._touched)

    def _free_list(self) -> list[int]:
        queue = self._pool.free_block_queue
        block, end = queue.fake_free_list_head.next_free_block, queue.fake_free_list_tail
        free = []
        # Bounded, since a block that was freed twice can close the list into a ring.
        for _ in range(self._last.capacity + 1):
            if block is end or block is None:
                break
            free.append(block.block_id)
            block = block.next_free_block
        return free

    def _acquired(self, blocks: Iterable[Any], are_new: bool = False) -> None:
        if units := _ids(blocks):
            self._touched.update(units)
            self._emit(Acquired(_BLOCKS, units, are_new))

    def _published(self, request: Any, blocks: Iterable[Any], *whole: Any) -> None:
        if units := _ids(blocks):
            self._emit(Published(request.request_id, units, caller(_CACHING), *whole))

    def _watch(self, pool: Any) -> None:
        def cached_full(
            _: object,
            request: Any,
            blocks: Any,
            num_cached_blocks: int,
            num_full_blocks: int,
            block_size: int,
            kv_cache_group_id: int,
        ) -> None:
            new = blocks[num_cached_blocks:num_full_blocks]
            ends = [
                (block.block_id, count * block_size)
                for count, block in enumerate(new, num_cached_blocks + 1)
                if block.block_hash is not None
            ]
            self._published(request, new, kv_cache_group_id, tuple(ends))

        def cached_partial(
            _: object,
            request: Any,
            block: Any,
            num_tokens: int,
            kv_cache_group_id: int,
        ) -> None:
            self._emit(Evicted(_ids([block])))
            parts = ((block.block_id, num_tokens),)
            self._published(request, [block], kv_cache_group_id, (), parts)

        def moving_hashes(source: Any) -> None:
            # A pending copy takes one more reference to the block that its request goes on using.
            self._acquired([source])
            self._emit(Evicted(_ids([source])))

        def evicting(block: Any) -> None:
            # A manager takes back a state that it will overwrite. A free block is being reused.
            if block.ref_cnt:
                self._emit(Evicted(_ids([block])))

        def freeing(blocks: list[Any]) -> None:
            if blocks and (units := _ids(blocks)):
                self._touched.update(units)
                self._emit(Released(_BLOCKS, units, caller(("free",))))

        watch_items(pool, "free_blocks", before=freeing)
        acquired = self._acquired
        watch(pool, "get_new_blocks", after=lambda blocks: acquired(blocks, True))
        watch(pool, "touch", before=lambda blocks: acquired(blocks))
        self._of_contents = (
            watch(pool, "evict_blocks", before=lambda units: self._emit(Evicted(tuple(units)))),
            watch(pool, "_maybe_evict_cached_block", before=evicting),
            watch(pool, "cache_full_blocks", after=cached_full),
            watch(pool, "cache_partial_block", after=cached_partial),
        )
        watch(pool, "move_block_hashes", before=moving_hashes)
        for group in self._groups:
            watch(group.manager, "_apply_cow", before=lambda _, __, ___, copy: acquired([copy]))


def _is_in_free_list(block: Any) -> bool:
    before = block.prev_free_block
    return before is not None and before.next_free_block is block
