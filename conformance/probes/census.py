"""Count what every container and gauge holds that an engine's objects can reach.

Whether a container is trimmed on purpose, and whether a number is a gauge, is read from the source
of its class: the one has its length compared with something, and the other is decremented.
"""

import re
import sys
from collections import deque
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from conformance.observation.snapshot import Census, Held
from conformance.probes.request_tables import CONTAINER, ENTERED, SORTS, attributes_of, table_name

# A logger keeps what it is given until it prints, a tier stores blocks, and a counter makes IDs.
_NOT_COUNTED = ("StatLoggerManager", "SecondaryTierManager", "AtomicCounter")
# Each has a capacity, or an entry for each block. What a reset leaves of them still counts.
_BOUNDED = ("BlockPool", "EncoderCacheManager", "LRUCache", "KVCacheMetricsCollector")


def census_of(roots: Iterable[Any]) -> Census:
    found: dict[str, Held] = {}
    queue = deque((root, False, frozenset[str]()) for root in roots if _is_counted(root.__class__))
    seen = {id(root) for root, *_ in queue}
    while queue:
        owner, is_entry, within = queue.popleft()  # it may be an entry of a cache
        kind: Any = type(owner)
        is_bounded, trimmed, gauges = _traits(kind)
        for attribute, value in attributes_of(owner):
            inside: list[Any] = []
            has_hashes = False
            if (sort := SORTS[type(value)]) is ENTERED:
                inside, held = [value], None
            elif sort is CONTAINER and value:
                size, has_hashes = _measure(value, inside)
                is_spare = attribute.lstrip("_").startswith("free_")  # a pool's free list
                is_trimmed = attribute in trimmed or getattr(value, "maxlen", None)
                held = (
                    None
                    if is_trimmed
                    else Held(size, is_bounded or is_entry or has_hashes or is_spare, within)
                )
            else:
                held = (
                    Held(value, True, within)
                    if attribute in gauges and type(value) is int
                    else None
                )
            path = within
            if held:
                name = table_name(kind, attribute)
                found[name] = found[name].plus(held) if name in found else held
                path = within | {name} if inside else within
            for item in inside:
                if id(item) not in seen and _is_counted(item.__class__):
                    seen.add(id(item))
                    queue.append((item, is_entry or has_hashes, path))
    return found


def _measure(container: Any, objects: list[Any], depth: int = 3) -> tuple[int, bool]:
    size, has_hashes = len(container), False
    for item in [*container, *container.values()] if isinstance(container, dict) else container:
        if (sort := SORTS[type(item)]) is ENTERED:
            objects.append(item)
        elif sort is CONTAINER and depth and item:
            more, has_more = _measure(item, objects, depth - 1)
            size, has_hashes = size + more, has_hashes or has_more
        elif isinstance(item, bytes):
            has_hashes = True
    return size, has_hashes


def _derives_from(kind: type, names: tuple[str, ...]) -> bool:
    return any(base.__name__ in names for base in kind.__mro__)


@cache
def _is_counted(kind: type) -> bool:
    """What another package's connector stores for good cannot be told from what it leaks."""
    return kind.__module__.startswith("vllm") and not _derives_from(kind, _NOT_COUNTED)


@cache
def _traits(kind: type) -> tuple[bool, frozenset[str], frozenset[str]]:
    trimmed, gauges = zip(*(_read(base.__module__) for base in kind.__mro__), strict=True)
    return _derives_from(kind, _BOUNDED), frozenset().union(*trimmed), frozenset().union(*gauges)


@cache
def _read(module: str) -> tuple[frozenset[str], frozenset[str]]:
    file = module.startswith("vllm") and sys.modules[module].__file__
    source = Path(file).read_text("utf-8") if file else ""
    # Each begins with plain text, which is many times faster to search for.
    limit = r" len\(self\.(\w+)\) >=? (?![01]\b)[\w.]+:\n(?:.*\n){0,3}?.*\bself\.\1\.pop"
    decremented = (before[-80:].rpartition(".")[2] for before in source.split(" -= ")[:-1])
    return frozenset(re.findall(limit, source)), frozenset(filter(str.isidentifier, decremented))
