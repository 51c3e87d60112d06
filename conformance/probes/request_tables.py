"""Find the tables that hold a request by walking the engine's objects, so none need be named."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from inspect import isfunction
from itertools import chain
from typing import Any

from conformance.probes.renames import as_we_know

_CONTAINERS = (dict, list, set, frozenset, deque, tuple)
# Settings, models and pools hold no requests, or are counted by `slot-count`. An object cache
# is scratch space, overwritten before it is read.
_NOT_ENTERED = ("Config", "Module", "KVCacheBlock", "BlockPool", "Allocator", "PyObjectCache")
# vLLM's own code drops the oldest of these, at a length that no example reaches.
_TRIMMED = {"CPUOffloadingManager._finished_req_ids"}
_PACKAGES = ["vllm", "conformance.backends"]
CONTAINER, _TEXT, ENTERED = "container", "text", "entered"


Tables = dict[str, tuple[str, ...]]  # a table's name, and the requests that it holds


def joined(parts: Iterable[Tables]) -> Tables:
    whole: Tables = {}
    for part in parts:
        for table, names in part.items():
            whole[table] = tuple(sorted({*whole.get(table, ()), *names}))
    return whole


def tables_holding(
    roots: Iterable[object], names: Collection[str], but_for: Iterable[object] = ()
) -> Tables:
    wanted = set(names)
    found: dict[str, set[str]] = {}
    queue = deque(roots)
    seen = set(map(id, (*queue, *but_for)))
    while queue:
        kind: Any = type(owner := queue.popleft())
        for attribute, value in attributes_of(owner):
            sort = SORTS[type(value)]
            if sort is ENTERED:
                # A lone reference, such as the last batch's, is no table: it does not grow.
                items: Sequence[object] = (value,)
            elif sort is CONTAINER and value:
                items = _members(value)
                # Nor is a constant, such as the names of the tasks, which an ID may equal.
                kept = wanted.intersection(chain(*map(_ids_of, items)))
                if kept and not _is_constant(value):
                    if not _is_bounded(table := table_name(kind, attribute), value):
                        found.setdefault(table, set()).update(kept)
                    continue
            else:
                continue
            for item in items:
                if id(item) not in seen and not _ids_of(item):
                    seen.add(id(item))
                    queue.append(item)
    return {table: tuple(sorted(held)) for table, held in found.items()}


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(isinstance(item, str | int) or _is_constant(item) for item in value)
    return False


def _is_bounded(table: str, value: object) -> bool:
    """A history of the latest so many requests is no leak."""
    return table in _TRIMMED or (isinstance(value, deque) and value.maxlen is not None)


@cache
def table_name(cls: type, attribute: str) -> str:
    """After the class that makes the table, so that its subclasses share a signature."""
    for base in reversed(cls.__mro__):
        if isfunction(init := vars(base).get("__init__")) and attribute in init.__code__.co_names:
            return f"{as_we_know(base.__name__)}.{as_we_know(attribute)}"
    return f"{as_we_know(cls.__name__)}.{as_we_know(attribute)}"


def attributes_of(owner: object) -> list[tuple[str, Any]]:
    attributes = list(getattr(owner, "__dict__", {}).items())
    for slot in getattr(type(owner), "__slots__", ()):
        if hasattr(owner, slot):
            attributes.append((slot, getattr(owner, slot)))
    return attributes


def _members(container: Iterable[Any], depth: int = 3) -> list[object]:
    """The texts and the objects to enter."""
    members: list[object] = []
    # Copied at once, since another thread may change it.
    for item in [*container, *(container.values() if isinstance(container, dict) else ())]:
        if (sort := SORTS[type(item)]) is CONTAINER:
            members += _members(item, depth - 1) if depth and item else ()
        elif sort:
            members.append(item)
    return members


def _ids_of(item: object) -> list[str]:
    """An ID itself, or those of a request's record: the engine's, and the client's."""
    if isinstance(item, str):
        return [item]
    attributes = ("request_id", "external_req_id")
    return [str(getattr(item, name)) for name in attributes if hasattr(item, name)]


def enter_package_of(cls: type) -> None:
    """A connector from elsewhere has tables too."""
    if not cls.__module__.startswith(tuple(_PACKAGES)):
        _PACKAGES.append(cls.__module__.partition(".")[0])
        SORTS.clear()


class _Sorts(dict[type, str | None]):
    """What the walk does with the instances of each class."""

    def __missing__(self, cls: type) -> str | None:
        is_entered = cls.__module__.startswith(tuple(_PACKAGES)) and not any(
            base.__name__.endswith(_NOT_ENTERED) for base in cls.__mro__
        )
        if issubclass(cls, _CONTAINERS):
            self[cls] = CONTAINER
        elif issubclass(cls, str):
            self[cls] = _TEXT
        else:
            self[cls] = ENTERED if is_entered and not issubclass(cls, int) else None
        return self[cls]


SORTS = _Sorts()
