"""Pick, from a call of vLLM's method, the arguments that a watcher names."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from conformance.errors import EngineError
from conformance.probes import renames

# It takes what goes before the call's arguments, and those by place and by keyword.
Telling = Callable[[tuple[Any, ...], tuple[Any, ...], dict[str, Any]], object]
_NOWHERE = 1 << 30
_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Fitted(NamedTuple):
    tell: Telling
    first: int = _NOWHERE  # a call with so many arguments by place need only pass those on


class _Source(NamedTuple):
    """Of one argument."""

    place: int
    name: str
    default: object


class _Plan(NamedTuple):
    by_place: list[_Source]
    by_keyword: dict[str, _Source]
    is_prefix: bool  # it takes the call's first few, and no more


# Every example's scheduler is watched anew, and reading a signature takes longer than a step.
_plans: dict[object, _Plan | None] = {}


def fitted(watcher: Callable[..., object], method: Any, name: str, leading: int) -> Fitted:
    """`leading` of the watcher's parameters are not the method's."""
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in (watcher, method))
    if (key := (*codes, name, leading)) not in _plans or None in key:
        _plans[key] = _plan(watcher, method, name, leading)
    if (plan := _plans[key]) is None:
        return Fitted(lambda first, args, kwargs: watcher(*first, *args, **kwargs))

    def tell(first: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        given, named = list(first), {}
        for place, key, default in plan.by_place:
            value = args[place] if place < len(args) else kwargs.get(key, default)
            if value is Parameter.empty:
                break
            given.append(value)
        for own, (place, key, default) in plan.by_keyword.items():
            value = args[place] if place < len(args) else kwargs.get(key, default)
            if value is not Parameter.empty:
                named[own] = value
        return watcher(*given, **named)

    return Fitted(tell, len(plan.by_place) if plan.is_prefix else _NOWHERE)


def _plan(watcher: Callable[..., object], method: Any, name: str, leading: int) -> _Plan | None:
    wanted = list(inspect.signature(watcher).parameters.values())
    if any(each.kind in _STARRED for each in wanted):
        return None
    declared = inspect.signature(method).parameters.values()
    own = [each for each in declared if each.name != "self" and each.kind not in _STARRED]
    sources = {
        each.name: _Source(
            _NOWHERE if each.kind is each.KEYWORD_ONLY else at, each.name, each.default
        )
        for at, each in enumerate(own)
    }
    known = renames.parameters_as_we_know(name, tuple(sources))

    def source(earlier: str | None, fallback: _Source) -> _Source:
        if earlier not in known:
            return fallback
        if (now := known[earlier]) is None:
            lack = f"{method.__qualname__} no longer has the parameter {earlier}"
            raise EngineError(f"cannot observe this vLLM: {lack}, which a probe reads")
        return sources[now]

    by_place, by_keyword, in_order = [], {}, iter(known)
    for at, each in enumerate(wanted[leading:]):
        if each.kind is each.KEYWORD_ONLY:
            by_keyword[each.name] = source(each.name, _Source(_NOWHERE, each.name, each.empty))
        else:
            by_place.append(source(next(in_order, None), _Source(at, each.name, each.empty)))
    is_prefix = not by_keyword and all(at == each.place for at, each in enumerate(by_place))
    return _Plan(by_place, by_keyword, is_prefix)
