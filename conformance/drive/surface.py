"""What the build under test offers its users, and how much of that a search drives."""

import typing
from collections.abc import Iterable, Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple

from conformance.trace.surface import Known

Values = tuple[object, ...]
Schema = Mapping[str, Any]  # of JSON
# Zero is drawn only where a bound allows it, since much code takes a count to be positive.
_WHOLE, _REAL = (1, 2, 3, 4, 8, 16), (0.25, 0.5, 0.9, 1.5)
# A flag, a number or a choice with such a word in its name may still reach outside the engine.
_REACHES_OUT = {
    *("address", "code", "dir", "download", "endpoint", "insecure", "path", "plugin", "plugins"),
    *("port", "ports", "ray", "trust", "url", "nnodes", "parallel", "processes", "servers"),
}
_UNITS_OF_MEMORY = {"gb": 2**-10, "gib": 2**-10, "mb": 1, "mib": 1}  # and the most that is drawn
_BOUNDS = {"ge": "__ge__", "gt": "__gt__", "le": "__le__", "lt": "__lt__"}


class Names(NamedTuple):
    driven: tuple[str, ...] = ()
    left_out: dict[str, str] = {}  # noqa: RUF012 - each with its reason
    unknown: tuple[str, ...] = ()

    def among(self, names: Iterable[str]) -> "Names":
        wanted = set(names)
        return Names(
            tuple(name for name in self.driven if name in wanted),
            {name: why for name, why in self.left_out.items() if name in wanted},
            tuple(name for name in self.unknown if name in wanted),
        )


class Surface(NamedTuple):
    settings: Names
    request_fields: Names
    methods: Names
    routes: Names
    caches: Names
    of_scheduling: frozenset[str]  # the settings of the scheduler and the cache


class Plain(NamedTuple):
    """The values to draw, for each name that has no generator of its own."""

    settings: Mapping[str, Values] = {}
    sampling: Mapping[str, Values] = {}
    pooling: Mapping[str, Values] = {}
    of_scheduling: frozenset[str] = frozenset()  # the settings of the scheduler and the cache
    new: frozenset[str] = frozenset()  # the settings that no release of ours has
    unknown: tuple[str, ...] = ()  # the settings and fields that are neither drawn nor left out


class Field(NamedTuple):
    kind: Any
    default: object
    bounds: tuple[Any, ...] = ()  # as `annotated_types` has them


def values_to_draw(fields: Mapping[str, Field], known: Known) -> dict[str, Values]:
    own = {name: field for name, field in fields.items() if name not in known.by_hand}
    drawn = {
        name: tuple(known.values.get(name) or values_of(name, field))
        for name, field in own.items()
        if name not in known.left_out
    }
    return {name: values for name, values in drawn.items() if values}


def sorted_out(names: Iterable[str], driven: Iterable[str], reasons: Mapping[str, str]) -> Names:
    every, ours = sorted(set(names)), set(driven)
    left_out = {name: reasons[name] for name in every if name in reasons and name not in ours}
    return Names(
        tuple(name for name in every if name in ours),
        left_out,
        tuple(name for name in every if name not in ours and name not in left_out),
    )


class Document(NamedTuple):
    """What the app's OpenAPI document says of the routes for requests."""

    bodies: Mapping[str, Schema]
    named: Mapping[str, Schema]  # those that others refer to


def reaches_out(name: str) -> bool:
    return not _REACHES_OUT.isdisjoint(name.split("_"))


def values_of(name: str, field: Field) -> Values:
    """Those other than its default. There are none unless it is a flag, a number or a choice."""
    if reaches_out(name):
        return ()
    words, values = set(name.split("_")), _of_type(field.kind, field.bounds)
    for most in (_UNITS_OF_MEMORY[unit] for unit in words & _UNITS_OF_MEMORY.keys()):
        kinds = {type(each) for each in values}
        values = [each for each in (*values, most) if type(each) in kinds and (each or 0) <= most]
    if all(each is None for each in values):
        return ()
    return tuple(dict.fromkeys(each for each in values if each != field.default))


def _of_type(kind: Any, bounds: tuple[Any, ...]) -> list[Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _of_type(arguments[0], (*bounds, *arguments[1:]))
    if origin in (typing.Union, UnionType):
        return [value for each in arguments for value in _of_type(each, bounds)]
    if origin is Literal:
        return list(arguments)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [each.value for each in kind if isinstance(each.value, int | str)]
    if kind is int or kind is float:
        edges = [kind(edge) for bound in bounds if (edge := getattr(bound, "ge", None)) is not None]
        numbers = (*(_WHOLE if kind is int else _REAL), *edges)
        return [each for each in numbers if all(_is_within(each, bound) for bound in bounds)]
    return [True, False] if kind is bool else [None] if kind is NoneType else []


def _is_within(number: float, bound: Any) -> bool:
    edges = ((test, getattr(bound, name, None)) for name, test in _BOUNDS.items())
    return all(edge is None or getattr(float(number), test)(edge) for test, edge in edges)
