"""Read the members of vLLM's classes and modules from memory, where a patch may change them."""

import ast
import dis
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from conformance.probes.names.outlines import (
    Function,
    Members,
    Outline,
    Parameters,
    Sources,
    joined,
    spelled_parameters,
    texts_of,
)
from conformance.probes.names.table import Place

_NOT_VLLMS = ("builtins", "abc", "enum", "typing", "msgspec", "torch")


class Loaded:
    """Create it before the first patch is applied. It can then tell what patches have changed."""

    def __init__(
        self, files: Sources, places: list[Place], text_of: Callable[[CodeType], str | None]
    ) -> None:
        self._files, self._text_of = files, text_of
        self._before = {place: _state(found) for place in places if (found := _find(place))}

    def has_changed(self, place: Place) -> bool:
        """A module that a patch was the first to import counts as changed."""
        if f"vllm.{place.module}" not in sys.modules:
            return False
        found, before = _find(place), self._before.get(place)
        if found is None or before is None:
            return found is not None or before is not None
        now = _state(found)
        return now.keys() != before.keys() or any(now[key] is not before[key] for key in now)

    def has_new_functions(self, place: Place) -> bool:
        found, before = _find(place), self._before.get(place)
        return bool(found and before and _state(found).keys() - before.keys())

    def outline(self, place: Place) -> Outline | None:
        if (found := _find(place)) is None:
            return None
        members: Members = {}
        if not place.cls:
            # A lazily imported submodule is not yet an attribute.
            members = dict.fromkeys((*dir(found), *self._files.submodules(place.module)))
        for holder in reversed(_holders(found)):
            members = dict.fromkeys(vars(holder).get("__annotations__", ())) | members
            for name, value in vars(holder).items():
                members[name] = _parameters(name, value, bool(place.cls))
                for function in _functions(name, value) if place.cls else ():
                    members = dict.fromkeys(_assigned_by(function.__code__)) | members
        bases = _holders(found)[1:]
        lineage = (
            Place(each.__module__.removeprefix("vllm."), each.__qualname__) for each in bases
        )
        return Outline(place, members, (place, *lineage), cache(lambda: self._texts(place, found)))

    def _texts(self, place: Place, found: Any) -> dict[str, str]:
        written = self._files.outline(place)
        parts = [{"": written.texts().get("", "")}] if written else []
        for name, value in (each for holder in _holders(found) for each in vars(holder).items()):
            if place.cls or vars(found)["__name__"] == getattr(value, "__module__", None):
                parts += ({name: self._text(name, f.__code__)} for f in _functions(name, value))
        return joined(parts)

    def _text(self, name: str, code: CodeType) -> str:
        text = None if code.co_filename.startswith("<") else self._text_of(code)
        if node := text and _definitions(text).get((code.co_name, code.co_firstlineno)):
            own = texts_of([node])[code.co_name]
            return own.replace(f"def {code.co_name}(", f"def {name}(", 1)
        # Its source is unknown, so return a text that matches no real one.
        return "\n".join(f"unread self.{each}" for each in code.co_names if "__" not in name)


@cache
def _definitions(text: str) -> dict[tuple[str, int], Function]:
    functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, Function))
    return {(f.name, min(each.lineno for each in (f, *f.decorator_list))): f for f in functions}


def _find(place: Place) -> Any:
    found: Any = sys.modules.get(f"vllm.{place.module}")
    for name in filter(None, place.cls.split(".")):
        found = None if found is None else vars(found).get(name)
    return found


def _holders(found: Any) -> list[Any]:
    if not isinstance(found, type):
        return [found]
    return [each for each in found.__mro__ if each.__module__.partition(".")[0] not in _NOT_VLLMS]


def _state(found: Any) -> dict[tuple[int, str], object]:
    state: dict[tuple[int, str], object] = {}
    for depth, holder in enumerate(_holders(found)):
        state |= {(depth, f":{name}"): None for name in vars(holder).get("__annotations__", ())}
        for name, value in vars(holder).items():
            function = next(_functions(name, value), None)
            state[depth, name] = function and function.__code__
    return state


def _functions(name: str, value: object) -> Iterator[FunctionType]:
    """The functions behind an attribute, undecorated. A patch's wrapper follows its original."""
    kind = type(value)
    if issubclass(kind, property):
        wrapped = [getattr(value, each) for each in ("fget", "fset")]
    else:
        is_callable = issubclass(kind, FunctionType | staticmethod | classmethod)
        wrapped = [value] if is_callable else []
    for each in wrapped:
        if isinstance(function := each and inspect.unwrap(each), FunctionType):
            yield from _originals(function, name, set())
            yield function


def functions_held_by(wrapper: FunctionType) -> list[FunctionType]:
    """The functions in its globals, defaults and closure, where a patch keeps the original."""
    held = [wrapper.__globals__.get(each) for each in wrapper.__code__.co_names]
    held += (*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values())
    held += gc.get_referents(*wrapper.__closure__ or ())
    held += gc.get_referents(*(each for each in held if type(each) in (dict, list, tuple)))
    unwrapped = (inspect.unwrap(each) for each in held if type(each) is FunctionType)
    return [each for each in unwrapped if type(each) is FunctionType]


def _originals(wrapper: FunctionType, name: str, seen: set[object]) -> Iterator[FunctionType]:
    if _is_vllms(wrapper) or wrapper in seen:
        return
    seen.add(wrapper)
    for each in functions_held_by(wrapper):
        if _is_vllms(each) and each.__code__.co_name == name:
            yield each
        else:
            yield from _originals(each, name, seen)


def _is_vllms(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("vllm.")


def _parameters(name: str, value: object, is_method: bool) -> Parameters | None:
    if type(value) is property or not (function := next(_functions(name, value), None)):
        return None
    code, has_self = function.__code__, is_method and type(value) is not staticmethod
    by_keyword = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    return spelled_parameters(code.co_varnames[has_self : code.co_argcount], list(by_keyword))


@cache
def _assigned_by(code: CodeType) -> tuple[str, ...]:
    names = [n for each in code.co_consts if isinstance(each, CodeType) for n in _assigned_by(each)]
    if dis.opmap["STORE_ATTR"] in code.co_code[::2]:
        steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        for load, store in pairwise(steps):
            # Newer Pythons load two variables in one instruction.
            owner = load.argval[-1] if type(load.argval) is tuple and load.argval else load.argval
            if store.opname == "STORE_ATTR" and owner == "self":
                names.append(store.argval)
    return tuple(names)
