"""Find the tables that hold a request by walking the engine's objects, so none need be named."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cache

_CONTAINERS = (dict, list, set, frozenset, deque, tuple)
# Settings, models and pools hold no requests, or are counted by `slot-count`. An object cache
# is scratch space, overwritten before it is read.
_NOT_ENTERED = ("Config", "Module", "KVCacheBlock", "BlockPool", "Allocator", "PyObjectCache")


def tables_holding(roots: Iterable[object], names: Collection[str]) -> dict[str, tuple[str, ...]]:
    wanted = set(names)
    found: dict[str, set[str]] = {}
    queue = deque(roots)
    seen = {id(root) for root in queue}
    while queue:
        owner = queue.popleft()
        for attribute, value in _attributes(owner):
            for item in _members(value) if isinstance(value, _CONTAINERS) else (value,):
                if (name := _request_named_by(item)) is not None:
                    # A lone reference, such as the last batch's, does not grow with use.
                    if name in wanted and item is not value:
                        found.setdefault(f"{type(owner).__name__}.{attribute}", set()).add(name)
                elif _is_entered(item) and id(item) not in seen:
                    seen.add(id(item))
                    queue.append(item)
    return {table: tuple(sorted(held)) for table, held in found.items()}


def _attributes(owner: object) -> Iterator[tuple[str, object]]:
    if hasattr(owner, "__dict__"):
        yield from vars(owner).items()
    for slot in getattr(type(owner), "__slots__", ()):
        if hasattr(owner, slot):
            yield slot, getattr(owner, slot)


def _members(container: Iterable[object], depth: int = 3) -> Iterator[object]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    for item in items:
        if not isinstance(item, _CONTAINERS):
            if not isinstance(item, int):
                yield item
        elif depth:
            yield from _members(item, depth - 1)


def _request_named_by(item: object) -> str | None:
    if isinstance(item, str):
        return item
    if _is_entered(item) and hasattr(item, "request_id"):
        return str(item.request_id)
    return None


def _is_entered(item: object) -> bool:
    cls: type = type(item)
    return _enters_instances(cls)


@cache
def _enters_instances(cls: type) -> bool:
    return cls.__module__.startswith(("vllm", "conformance.backends")) and not any(
        base.__name__.endswith(_NOT_ENTERED) for base in cls.__mro__
    )
