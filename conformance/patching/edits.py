"""Replace a piece of a loaded vLLM function's source, in memory. No file is changed."""

import inspect
import sys
from collections.abc import Iterable
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from conformance.patching import renamed_code, sources
from conformance.probes.names.loaded import functions_held_by


class Edit(NamedTuple):
    function: str  # module:Class.method, below vllm unless it is one of our stand-ins
    old: str
    new: str
    otherwise: "Edit | None" = None  # for a release that lacks the function or the text
    is_literal: bool = False  # it was written for this very build, so no rename is followed


class DoesNotApply(Exception):
    """This build lacks the function or the text, or the function's own text is not known."""


class Changes:
    """Edits that are undone together. They apply on top of those of any other `Changes`."""

    def __init__(self) -> None:
        self._originals: list[tuple[FunctionType, CodeType]] = []

    def apply(self, edits: Iterable[Edit]) -> None:
        """Apply all of the edits, or none."""
        before = len(self._originals)
        try:
            for edit in edits:
                self._swap_code(*_first_that_applies(edit))
        except DoesNotApply:
            self.undo(keep=before)
            raise

    def _swap_code(self, function: FunctionType, module_source: str) -> None:
        """Give a function the code that it has in this version of its module."""
        old = function.__code__
        new = sources.code_in(module_source, old.co_qualname, old)
        if new is None or new.co_freevars != old.co_freevars:
            raise DoesNotApply(f"{function.__qualname__} cannot be compiled again")
        self._originals.append((function, old))
        function.__code__ = new
        sources.remember(new, module_source)
        inner = {each.co_qualname: each for each in new.co_consts if isinstance(each, CodeType)}
        for wrapper in _wrappers_made_by(old):
            code = inner.get(wrapper.__code__.co_qualname)
            if code and code.co_freevars == wrapper.__code__.co_freevars:
                self._originals.append((wrapper, wrapper.__code__))
                wrapper.__code__ = code

    def undo(self, keep: int = 0) -> None:
        while len(self._originals) > keep:
            function, code = self._originals.pop()
            function.__code__ = code


def _wrappers_made_by(decorator: CodeType) -> set[FunctionType]:
    """Those around vLLM's module-level functions, which were made before the edit."""
    inner = {id(each) for each in decorator.co_consts if isinstance(each, CodeType)}
    if not inner or "." in decorator.co_qualname:
        return set()
    modules = [each for name, each in sys.modules.items() if each and name.startswith("vllm.")]
    found = set()
    for member in (member for module in modules for member in vars(module).values()):
        while type(member) is FunctionType:
            found |= {member} if id(member.__code__) in inner else set()
            member = vars(member).get("__wrapped__")
    return found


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


def _first_that_applies(edit: Edit) -> tuple[FunctionType, str]:
    try:
        return _edited(edit)
    except DoesNotApply:
        if not edit.otherwise:
            raise
        return _first_that_applies(edit.otherwise)


def _edited(edit: Edit) -> tuple[FunctionType, str]:
    """The function to change, and its module's source with the edit made."""
    module, _, qualname = edit.function.partition(":")
    changed = ("", "") if edit.is_literal else sources.changed_in_tree()
    names = dict(renamed_code.renamed(*changed, attributes=True))
    outer = resolve(f"{module}:{renamed_code.with_names(qualname, names)}")
    released = sources.released(f"vllm.{module}")
    # A patch may have replaced the function with a wrapper that calls it.
    for function in (outer, *(f for f in functions_held_by(outer) if f.__qualname__ == qualname)):
        code = function.__code__
        # Recompiling would undo another in-memory change, and so seem to cure its fault.
        if (text := sources.text_of(code)) is None:
            raise DoesNotApply(f"{function.__qualname__} was changed, and its text is not known")
        before, body, after = _around(text, code.co_qualname, code)
        was = _around(released, qualname, code)[1] or body
        old, new = edit.old, edit.new
        if text != released and not edit.is_literal:
            names |= renamed_code.renamed(released, text, attributes=True)
            own = names | dict(renamed_code.renamed(was, body, attributes=False))
            old, new = (
                renamed_code.with_names(piece, own).replace(
                    f"\n{_indent(was)}", f"\n{_indent(body)}"
                )
                for piece in (old, new)
            )
        if place := renamed_code.place_of(old, body):
            return function, f"{before}{body[: place.start]}{new}{body[place.stop :]}{after}"
    raise DoesNotApply(f"{edit.function} has no {edit.old!r}")


def _around(text: str, qualname: str, like: CodeType) -> tuple[str, str, str]:
    """Split a module's source into the text before a function, the function, and the rest."""
    if (code := sources.code_in(text, qualname, like)) is None:
        return text, "", ""
    lines, first = text.splitlines(keepends=True), code.co_firstlineno - 1
    end = first + len(inspect.getblock(lines[first:]))
    return "".join(lines[:first]), "".join(lines[first:end]), "".join(lines[end:])


def _indent(block: str) -> str:
    return block[: len(block) - len(block.lstrip(" "))]
