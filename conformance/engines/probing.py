"""Tools for watching vLLM without changing what it does."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from conformance.engines import EngineError, renames

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def watch(
    owner: object,
    method: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> None:
    """Around one object's method, call `before(*args)` and `after(result, *args)`."""
    original = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            # Passing no keywords on still copies them, and this runs several times in each step.
            if before:
                before(*args)
            result = original(*args)
            if after:
                after(result, *args)
            return result
        if before:
            before(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            after(result, *args, **kwargs)
        return result

    setattr(owner, method, watched)


def caller(skipping: tuple[str, ...] = ()) -> str:
    """The nearest vLLM function on the stack whose name starts with none of `skipping`."""
    frame = sys._getframe(2)
    while True:
        code = frame.f_code
        if name := _name_unless_skipped(code.co_filename, code.co_name, skipping):
            return name
        if not frame.f_back:
            return code.co_name
        frame = frame.f_back


@cache
def _name_unless_skipped(file: str, function: str, skipping: tuple[str, ...]) -> str | None:
    name = renames.as_we_know(function)
    return None if file.startswith(_OURS) or name.startswith(skipping) else name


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
    """Whichever of these names this release uses."""
    for attribute in attributes:
        if hasattr(owner, attribute):
            return attribute
    raise renames.missing(owner, *attributes)
