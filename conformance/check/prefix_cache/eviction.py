"""What the prefix cache must still have, and in which order it may give that up.

A block counts from when vLLM says that it has cached it. Full attention's count too once they are
full of tokens that the scheduler knew, whatever it says. A block counts until it is taken for
something else, is evicted by name, or the cache is reset.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from math import lcm
from typing import NamedTuple

from conformance.check.block_contents import Memory, Sequence
from conformance.check.caches import caches_of
from conformance.check.caches.attention import Attention
from conformance.check.caches.base import Cache, Task
from conformance.observation.events import Evicted, Published
from conformance.observation.profile import Profile

_Key = tuple[int, int, int, int]  # a group, a prefix's length, and its first and last token


class LostHit(NamedTuple):
    name: str
    hit: int
    resident: int  # tokens


class EarlyEviction(NamedTuple):
    block: int
    spared: int  # it was due before
    were_freed_together: bool


def is_followed(profile: Profile) -> bool:
    """A head's blocks are keyed by later tokens too, and a connector has its own say in a hit."""
    return profile.caches_prefixes and not (profile.has_drafter_cache or profile.connector)


class Residents:
    """It goes by the shadow memory, and so is told of events in the worker's order."""

    def __init__(self, profile: Profile, memory: Memory) -> None:
        self._memory, self._caches = memory, caches_of(profile)
        self._full = [cache for cache in self._caches if cache.kind == Attention.kind]
        self._grid = lcm(*(cache.block_size for cache in self._caches))
        # Otherwise a sampled token's block is cached later, if its request is still running then.
        self._knows_every_token = profile.in_flight == 1 and not profile.speculates
        self._blocks: defaultdict[_Key, set[int]] = defaultdict(set)
        self._keys: dict[int, _Key] = {}
        self._unwritten: dict[int, int] = {}  # cached for a prefix of this length
        self._reused: set[int] = set()  # since the last step
        self._sent: dict[str, int] = {}  # how many tokens each was admitted with
        self.ignored: set[str] = set()  # requests whose hits have rules of their own

    def publish(self, event: Published) -> None:
        if event.name not in self.ignored:
            self._unwritten.update(event.ends)

    def note_eviction(self, event: Evicted) -> None:
        for block in event.units:
            self._unwritten.pop(block, None)
        if event.are_reused:
            self._reused.update(event.units)
        else:
            self._evict(event.units)

    def _evict(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if key := self._keys.pop(block, None):
                self._blocks[key].remove(block)
                if not self._blocks[key]:
                    del self._blocks[key]

    def clear(self) -> None:
        self._evict(list(self._keys))
        self._unwritten = {}

    def forget(self, name: str) -> None:
        self._sent.pop(name, None)

    def lost_hits(self, tasks: list[Task]) -> list[LostHit]:
        """Before their step has written anything. A request looks first, and then takes blocks."""
        reused, self._reused = self._reused, set()
        taken = [
            (task, reused.intersection(chain(*(table.blocks for table in task.sequence.tables))))
            for task in tasks
            if task.sent
        ]
        self._evict(reused.difference(*(own for _, own in taken)))
        lost = []
        for task, own in taken:
            lost.append(self._lost_hit(task))
            self._evict(own)
        return list(filter(None, lost))

    def _lost_hit(self, task: Task) -> LostHit | None:
        sequence = task.sequence
        if sequence.name in self.ignored:
            return None
        best, most = 0, task.sent - 1
        for cache in self._full:
            end = task.start // cache.block_size * cache.block_size
            while end < most and self._has(cache, sequence, end + cache.block_size):
                end += cache.block_size
            most = min(most, end)
        others = [cache for cache in self._caches if cache not in self._full]
        for length in range((task.start // self._grid + 1) * self._grid, most + 1, self._grid):
            needs = ((cache, need) for cache in others for need in cache.hit_needs(length))
            if all(self._has(cache, sequence, need.end) for cache, need in needs):
                best = length
        return LostHit(sequence.name, task.start, best) if best else None

    def note_writes(self, tasks: list[Task]) -> None:
        for sequence, start, end, _, sent in tasks:
            if sent:
                self._sent[sequence.name] = sent
            if not self._knows_every_token:
                end = min(end, self._sent[sequence.name] // self._grid * self._grid)
            for cache in self._full if sequence.name not in self.ignored else ():
                size = cache.block_size
                for column in range(start // size, end // self._grid * self._grid // size):
                    self._add(sequence.tables[cache.index].block(column), (column + 1) * size)
        if self._unwritten:
            for block, end in self._unwritten.items():
                self._add(block, end)
            self._unwritten = {}

    def _add(self, block: int, end: int) -> None:
        group, spans, _ = self._memory.content(block)
        if spans and block not in self._keys and spans[-1].end == end:
            tokens = spans[-1].tokens
            self._keys[block] = key = group, end, tokens[0], tokens[end - 1]
            self._blocks[key].add(block)

    def _has(self, cache: Cache, reader: Sequence, end: int) -> bool:
        if end > len(tokens := reader.tokens):
            return False
        start = end - (cache.block_size if cache.grows else 1)
        blocks = self._blocks.get((cache.index, end, tokens[0], tokens[end - 1]), ())
        return any(self._memory.has(block, cache.index, reader, start, end) for block in blocks)


class EvictionOrder:
    """Of full attention's cached blocks: the longest unused first, and a prefix from its end."""

    def __init__(self, profile: Profile) -> None:
        groups = [cache.index for cache in caches_of(profile) if cache.kind == Attention.kind]
        self._idle: dict[int, dict[int, int]] = {group: {} for group in groups}  # by which release
        self._cached: dict[int, tuple[int, int]] = {}  # each one's group, and its prefix's length
        self._releases = 0

    def publish(self, event: Published) -> None:
        if event.group in self._idle:
            self._cached.update((block, (event.group, end)) for block, end in event.ends)

    def release(self, unheld: list[int]) -> None:
        self._releases += 1
        for block in sorted(self._cached.keys() & unheld, key=self._cached.__getitem__)[::-1]:
            self._idle[self._cached[block][0]][block] = self._releases

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._cached:
                self._idle[self._cached[block][0]].pop(block, None)

    def evict(self, blocks: tuple[int, ...]) -> None:
        self.hold(blocks)
        for block in blocks:
            self._cached.pop(block, None)

    def clear(self) -> None:
        self.evict(tuple(self._cached))

    def out_of_turn(self, taken: tuple[int, ...]) -> EarlyEviction | None:
        for idle in self._idle.values():
            if evicted := idle.keys() & taken:
                due = list(islice(idle, len(evicted)))
                if early := evicted.difference(due):
                    block, spared = min(early), next(each for each in due if each not in evicted)
                    return EarlyEviction(block, spared, idle[block] == idle[spared])
        return None
