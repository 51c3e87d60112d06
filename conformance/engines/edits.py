"""Change a piece of a loaded vLLM function, in memory. No file is touched."""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

# The module's text, as it would have to be to give this code. By identity: equal code may differ.
_sources: dict[int, tuple[CodeType, str]] = {}


class Edit(NamedTuple):
    function: str  # module:Class.method, below vllm unless it is one of our stand-ins
    old: str
    new: str


class Fix(NamedTuple):
    edits: tuple[Edit, ...]
    tested_on: tuple[str, ...]  # releases on which a test holds that it cures its fixture


class DoesNotApply(Exception):
    """This build lacks the function or the text, or the function is no longer as its text says."""


class Changes:
    """Edits that are undone together. They build on those of any other `Changes`."""

    def __init__(self) -> None:
        self._originals: list[tuple[FunctionType, CodeType]] = []

    def apply(self, edits: Iterable[Edit]) -> None:
        """All of them, or none."""
        before = len(self._originals)
        try:
            for edit in edits:
                function = resolve(edit.function)
                self.swap_code(function, _edited(function, edit))
        except DoesNotApply:
            self.undo(keep=before)
            raise

    def swap_code(self, function: FunctionType, module_source: str) -> None:
        """Give a function the code that it has in this version of its module."""
        old = function.__code__
        new = _code_like(old, module_source)
        if new is None or new.co_freevars != old.co_freevars:
            raise DoesNotApply(f"{function.__qualname__} cannot be compiled again")
        self._originals.append((function, old))
        function.__code__, _sources[id(new)] = new, (new, module_source)

    def undo(self, keep: int = 0) -> None:
        while len(self._originals) > keep:
            function, code = self._originals.pop()
            function.__code__ = code


def resolve(name: str) -> FunctionType:
    module, _, qualname = name.partition(":")
    try:
        found: Any = import_module(
            module if module.startswith("conformance.") else f"vllm.{module}"
        )
        for part in qualname.split("."):
            found = getattr(found, part)
    except (AttributeError, ImportError):
        raise DoesNotApply(f"there is no {name}") from None
    function = inspect.unwrap(found.__func__ if inspect.ismethod(found) else found)
    if not isinstance(function, FunctionType):
        raise DoesNotApply(f"{name} is not a Python function")
    return function


def _edited(function: FunctionType, edit: Edit) -> str:
    lines = _source_of(function).splitlines(keepends=True)
    first = function.__code__.co_firstlineno - 1
    block = inspect.getblock(lines[first:])
    if edit.old not in (body := "".join(block)):
        raise DoesNotApply(f"{edit.function} has no {edit.old!r}")
    lines[first : first + len(block)] = [body.replace(edit.old, edit.new, 1)]
    return "".join(lines)


def _source_of(function: FunctionType) -> str:
    code = function.__code__
    if id(code) in _sources:
        return _sources[id(code)][1]
    path = Path(code.co_filename)
    # Somebody else's change in memory would be lost, and its fault would pass for cured.
    if not path.is_file() or _code_like(code, source := path.read_text("utf-8")) != code:
        raise DoesNotApply(f"{function.__qualname__} differs from its file")
    return source


def _code_like(code: CodeType, module_source: str) -> CodeType | None:
    return _functions(module_source, code.co_filename).get((code.co_qualname, code.co_firstlineno))


@cache
def _functions(module_source: str, filename: str) -> dict[tuple[str, int], CodeType]:
    try:
        module = compile(module_source, filename, "exec", dont_inherit=True)
    except SyntaxError:
        return {}
    return {(code.co_qualname, code.co_firstlineno): code for code in _nested(module)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
