"""Follow a private name of vLLM's that a build has changed: by `--rename`, or as the survey found.

The old name becomes an alias that only our own code sees, so a rename that vLLM has left half done
still fails. Where a build has the old name, nothing changes: one flag serves a whole bisect.
"""

import inspect
import sys
from difflib import get_close_matches
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from conformance.errors import BadInput, EngineError, shown
from conformance.probes.names.survey import REMOVED, Rename, Survey

_old_names: dict[str, str] = {}
_parameters: dict[tuple[str, tuple[str, ...]], dict[str, str | None]] = {}
_aliases: list[tuple[type, str]] = []


def parse(given: str) -> Rename:
    full, _, new = (part.strip() for part in given.partition("="))
    owner, _, old = full.rpartition(".")
    words = (*full.split("."), *([] if new == REMOVED else [new]))
    if not (owner.startswith("vllm.") and all(map(str.isidentifier, words))):
        example = "vllm.v1.core.sched.scheduler.Scheduler.deferred_frees=pending_frees"
        raise BadInput(f"expected a full name and its new one, as in {example}, got {shown(given)}")
    return Rename(owner, old, new)


def install(given: list[Rename], found: Survey) -> None:
    """In place of those before."""
    uninstall()
    _old_names.update(found.old_names)
    _parameters.update(found.parameters)
    for rename in (each for each in (*given, *found.followed) if each.new != REMOVED):
        try:
            owner = resolve_name(rename.owner)
        except (AttributeError, ImportError) as error:
            raise BadInput(f"--rename: this vLLM has no {rename.owner}: {error}") from None
        _old_names[rename.new] = rename.old
        if isinstance(owner, ModuleType):
            owner.__class__ = holder = type("module", (type(owner),), {})
        elif isinstance(owner, type):
            # The probes read siblings alike, such as every kind of cache manager.
            holder = (_vllms_bases(owner) or [owner])[-1]
        else:
            raise BadInput(f"--rename: {rename.owner} is neither a class nor a module")
        if not hasattr(holder, rename.old):
            setattr(holder, rename.old, _Alias(rename.old, rename.new))
            _aliases.append((holder, rename.old))


def uninstall() -> None:
    _old_names.clear()
    _parameters.clear()
    while _aliases:
        delattr(*_aliases.pop())


def parameters_as_we_know(method: str, parameters: tuple[str, ...]) -> dict[str, str | None]:
    """Those that the base release has, in its order, each with its name here if it has one."""
    return _parameters.get((method, parameters)) or {name: name for name in parameters}


def as_we_know(function: str) -> str:
    """A signature keeps a function's old name, so that a known bug stays known."""
    return _old_names.get(function, function)


def missing(owner: object, *names: str) -> EngineError:
    kind = owner if isinstance(owner, type) else type(owner)
    concrete = [base for base in _vllms_bases(kind) if not inspect.isabstract(base)]
    if isinstance(owner, ModuleType):
        full = owner.__name__
    else:
        kind = concrete[-1] if concrete else kind
        full = f"{kind.__module__}.{kind.__qualname__}"
    lack = f"cannot observe this vLLM: {full} has no {' or '.join(names)}"
    if not full.startswith("vllm."):
        return EngineError(lack)
    alike = get_close_matches(names[0], set(dir(owner)) - set(names), n=3, cutoff=0.5)
    return EngineError(
        f"{lack}. If that was renamed, add --rename {full}.{names[0]}=NEW_NAME"
        + (f" (it has {', '.join(alike)})" if alike else "")
    )


def _vllms_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("vllm.")]


class _Alias:
    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        owner = kind if owner is None else owner
        if self._is_followed(owner):
            return getattr(owner, self._new)
        if not self._is_own(owner):
            message = f"{type(owner).__name__!r} object has no attribute {self._old!r}"
            raise AttributeError(message, name=self._old, obj=owner)
        return vars(owner)[self._old]

    def __set__(self, owner: Any, value: object) -> None:
        if self._is_followed(owner):
            setattr(owner, self._new, value)
        else:
            vars(owner)[self._old] = value

    def _is_own(self, owner: Any) -> bool:
        return not isinstance(owner, type) and self._old in getattr(owner, "__dict__", ())

    def _is_followed(self, owner: Any) -> bool:
        is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("conformance.")
        return is_ours and not self._is_own(owner) and hasattr(owner, self._new)
