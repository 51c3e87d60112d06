"""What the prefix cache says of its blocks, beside what the shadow memory finds in them.

A doubt is no violation: vLLM may have dropped the entry unseen. It tells the search which prompt
to send, and only a request that then reads the block makes a finding.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from conformance.check.block_contents import Content, Memory, Sequence
from conformance.check.caches.base import Cache
from conformance.observation.events import Published


class CacheEntry(NamedTuple):
    """A block has the end of this request's first so many tokens."""

    name: str
    group: int
    length: int


class CacheEntries:
    def __init__(self, caches: tuple[Cache, ...], memory: Memory) -> None:
        self._caches, self._memory = caches, memory
        self._entries: dict[int, CacheEntry] = {}
        self._found_right: dict[int, Content] = {}

    def publish(self, event: Published) -> None:
        for block, length in event.ends or event.parts:
            self._entries[block] = CacheEntry(event.name, event.group, length)
            self._found_right.pop(block, None)

    def reuse(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._entries.pop(block, None)

    def clear(self) -> None:
        self._entries.clear()

    def doubted(self, tokens_of: Callable[[str], list[int]]) -> Iterator[CacheEntry]:
        """Each once. One that goes beyond the tokens that are known waits for them."""
        for block, entry in list(self._entries.items()):
            content = self._memory.content(block)
            if content is self._found_right.get(block):
                continue
            if not 0 < entry.length <= len(tokens := tokens_of(entry.name)):
                continue
            # A hit that ends with an attention chunk reads nothing of it.
            own = list(self._caches[entry.group].hit_needs(entry.length))[-1:]
            reader = Sequence(entry.name, tokens, 0, 0)
            if all(self._memory.has(block, entry.group, reader, n.start, n.end) for n in own):
                self._found_right[block] = content
            else:
                del self._entries[block]
                yield entry
