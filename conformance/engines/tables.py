"""Find the tables that hold a request by walking the engine's objects, so none need be named."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from inspect import isfunction
from itertools import chain

_CONTAINERS = (dict, list, set, frozenset, deque, tuple)
# Settings, models and pools hold no requests, or are counted by `slot-count`. An object cache
# is scratch space, overwritten before it is read.
_NOT_ENTERED = ("Config", "Module", "KVCacheBlock", "BlockPool", "Allocator", "PyObjectCache")


Tables = dict[str, tuple[str, ...]]  # a table's name, and the requests that it holds


def joined(parts: Iterable[Tables]) -> Tables:
    whole: Tables = {}
    for part in parts:
        for table, names in part.items():
            whole[table] = tuple(sorted({*whole.get(table, ()), *names}))
    return whole


def tables_holding(roots: Iterable[object], names: Collection[str]) -> Tables:
    wanted = set(names)
    found: dict[str, set[str]] = {}
    queue = deque(roots)
    seen = {id(root) for root in queue}
    while queue:
        owner = queue.popleft()
        for attribute, value in _attributes(owner):
            # A lone reference, such as the last batch's, is no table: it does not grow with use.
            # Nor is a constant, such as the names of the tasks, which an ID may equal by chance.
            items = list(_members(value)) if isinstance(value, _CONTAINERS) else [value]
            is_table = isinstance(value, _CONTAINERS) and not _is_constant(value)
            if is_table and (kept := wanted.intersection(chain(*map(_ids_of, items)))):
                found.setdefault(_name(type(owner), attribute), set()).update(kept)
                continue
            for item in items:
                if _is_entered(item) and id(item) not in seen and not _ids_of(item):
                    seen.add(id(item))
                    queue.append(item)
    return {table: tuple(sorted(held)) for table, held in found.items()}


def _is_constant(value: object) -> bool:
    return isinstance(value, tuple | frozenset) and all(isinstance(item, str) for item in value)


def _name(cls: type, attribute: str) -> str:
    """After the class that makes the table, so that its subclasses share a signature."""
    for base in reversed(cls.__mro__):
        if isfunction(init := vars(base).get("__init__")) and attribute in init.__code__.co_names:
            return f"{base.__name__}.{attribute}"
    return f"{cls.__name__}.{attribute}"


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


def _ids_of(item: object) -> list[str]:
    """An ID itself, or those of a request's record: the engine's, and the client's."""
    if isinstance(item, str):
        return [item]
    attributes = ("request_id", "external_req_id") if _is_entered(item) else ()
    return [str(getattr(item, name)) for name in attributes if hasattr(item, name)]


def _is_entered(item: object) -> bool:
    cls: type = type(item)
    return _enters_instances(cls)


@cache
def _enters_instances(cls: type) -> bool:
    return cls.__module__.startswith(("vllm", "conformance.backends")) and not any(
        base.__name__.endswith(_NOT_ENTERED) for base in cls.__mro__
    )
