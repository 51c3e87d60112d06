"""Any of vLLM's objects as plain data, which can be compared with another build's.

An object becomes a dict of its public fields, so that a field which only one build has can be told
from one that differs. All else becomes a tuple, a number, text or None.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any
from zlib import crc32

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST, _LONGEST_ARRAY = 12, 64
# These lead to all of an engine's state, so each stands for itself by its ID.
_KNOWN_BY = {"Request": "request_id", "KVCacheBlock": "block_id"}
_Reader = Callable[[Any, int], object]


def as_plain(value: Any, depth: int = _DEEPEST) -> Any:
    if (kind := type(value)) in _PLAIN:
        return value
    return _READERS[kind](value, depth - 1) if depth else "..."


def _sequence(value: Any, depth: int) -> tuple[object, ...]:
    return tuple([item if type(item) in _PLAIN else as_plain(item, depth) for item in value])


def _set(value: Any, depth: int) -> object:
    return tuple(sorted(_sequence(value, depth), key=repr))


def _mapping(value: Any, depth: int) -> object:
    if not value:
        return ()
    pairs = [(as_plain(key, depth), as_plain(item, depth)) for key, item in value.items()]
    return tuple(sorted(pairs, key=lambda pair: repr(pair[0])))


def _array(value: Any, depth: int) -> object:
    flat = value.reshape(-1).tolist()
    content = _sequence(flat, depth) if len(flat) <= _LONGEST_ARRAY else crc32(repr(flat).encode())
    return tuple(value.shape), content


def _fields(names: list[str]) -> _Reader:
    public = [name for name in names if not name.startswith("_")]

    def read(value: Any, depth: int) -> object:
        items = ((name, getattr(value, name, None)) for name in public)
        return {n: item if type(item) in _PLAIN else as_plain(item, depth) for n, item in items}

    return read


def _attributes(value: Any, depth: int) -> object:
    return _fields(list(vars(value)))(value, depth)


def _reader_for(kind: Any) -> _Reader:
    if by := _KNOWN_BY.get(kind.__name__):
        return lambda value, _: getattr(value, by)
    if issubclass(kind, Enum):
        return lambda value, _: value.name
    if names := getattr(kind, "_fields", None) or getattr(kind, "__struct_fields__", None):
        return _fields(list(names))
    if is_dataclass(kind):
        return _fields([field.name for field in fields(kind)])
    if plain := next((each for each in (str, bytes, float, int) if issubclass(kind, each)), None):
        return lambda value, _: plain(value)
    for base, reader in (
        (Mapping, _mapping),
        (set | frozenset, _set),
        (Sequence | array, _sequence),
    ):
        if issubclass(kind, base):
            return reader
    if hasattr(kind, "reshape"):
        return _array
    if kind.__module__.startswith("vllm") and kind.__dictoffset__:
        return _attributes
    return lambda *_: "an object"


class _Readers(dict[type, _Reader]):
    def __missing__(self, kind: type) -> _Reader:
        self[kind] = _reader_for(kind)
        return self[kind]


_READERS = _Readers()
