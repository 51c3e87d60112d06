"""Tools for watching vLLM without changing what it does."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from conformance.errors import EngineError
from conformance.probes import renames
from conformance.probes.arguments import Fitted, fitted

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOBODY = Fitted(lambda *_: None)
_Function = Callable[..., Any]
_guard: ContextVar[Callable[[_Function], _Function] | None] = ContextVar("guard", default=None)


@contextmanager
def guarded_by(guard: Callable[[_Function], _Function]) -> Iterator[None]:
    """The probes that are attached meanwhile run inside it, and so need not raise into vLLM."""
    before = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(before)


def guarded(function: _Function) -> _Function:
    return guard(function) if (guard := _guard.get()) else function


def watch(
    owner: object,
    method: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> Callable[[], None]:
    """Around one object's method, call `before(*args)` and `after(result, *args)`.

    The function that this gives ends that, unless another has wrapped the method since.

    Each is given only the arguments that it names: the first few in the base release's order, and
    any others by keyword. So the method may gain parameters, and its callers may pass them as they
    like. One that takes `*args` is given the call as it is.
    """
    original = getattr(owner, method)
    # The object's own may be another watcher, which says nothing of its parameters.
    declared = getattr(type(owner), method, original)
    tell_before, first_before = fitted(before, declared, method, leading=0) if before else _NOBODY
    tell_after, first_after = fitted(after, declared, method, leading=1) if after else _NOBODY
    if guard := _guard.get():
        before, tell_before = before and guard(before), guard(tell_before)
        after, tell_after = after and guard(after), guard(tell_after)

    def watched(*args: Any, **kwargs: Any) -> Any:
        # Most watchers take the call's first few arguments, and this runs many times in a step.
        if before:
            if len(args) >= first_before:
                before(*args[:first_before])
            else:
                tell_before((), args, kwargs)
        result = original(*args, **kwargs)
        if after:
            if len(args) >= first_after:
                after(result, *args[:first_after])
            else:
                tell_after((result,), args, kwargs)
        return result

    def stop() -> None:
        if getattr(owner, method) is watched:
            setattr(owner, method, original)

    setattr(owner, method, watched)
    return stop


def watch_items(owner: object, method: str, before: Callable[[list[Any]], object]) -> None:
    """For a method that is given an iterator first, which can be read only once."""
    original, note = getattr(owner, method), guarded(before)

    def watched(*args: Any, **kwargs: Any) -> Any:
        note(items := list(args[0] if args else kwargs.pop(next(iter(kwargs)))))
        return original(items, *args[1:], **kwargs)

    setattr(owner, method, watched)


def caller(skipping: tuple[str, ...] = ()) -> str:
    """The nearest vLLM function on the stack whose name starts with none of `skipping`."""
    frame = sys._getframe(2)
    while frame.f_back:
        code = frame.f_code
        if not code.co_filename.startswith(_OURS):
            name = renames.as_we_know(code.co_name)
            if not name.startswith(skipping):
                return name
        frame = frame.f_back
    return frame.f_code.co_name


@contextmanager
def recipes_of(*classes: type[Any]) -> Iterator[dict[type[Any], Callable[[], Any]]]:
    """Note how vLLM constructs each of these classes, so that a new one can be made alike."""
    recipes: dict[type[Any], Callable[[], Any]] = {}
    originals = {cls: cls.__init__ for cls in classes}

    def noting(cls: type[Any]) -> Callable[..., None]:
        def __init__(self: object, *args: Any, **kwargs: Any) -> None:
            recipes[cls] = partial(type(self), *args, **kwargs)
            originals[cls](self, *args, **kwargs)

        return __init__

    for cls in classes:
        cls.__init__ = noting(cls)
    try:
        yield recipes
    finally:
        for cls, original in originals.items():
            cls.__init__ = original
    if missing := [cls.__name__ for cls in classes if cls not in recipes]:
        raise EngineError(f"cannot observe this engine: it runs without vLLM's {missing[0]}")


def first_of(owner: object, *attributes: str) -> str:
    """Whichever of these names a V0 release uses. For V1, `names` says."""
    for attribute in attributes:
        if hasattr(owner, attribute):
            return attribute
    raise renames.missing(owner, *attributes)
