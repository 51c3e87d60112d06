"""Find the source that a loaded function was compiled from, which a patch may have changed.

A candidate source is accepted only if compiling it gives exactly the function's code.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import Any

# Keyed by identity, since different sources may compile to equal code.
_given: dict[int, tuple[CodeType, str]] = {}
_compiled_by_patches: list[str | bytes | ast.AST] = []
_is_patching = False


@contextmanager
def noting() -> Iterator[None]:
    """Record every source that Python compiles inside the block, by any route."""
    global _is_patching
    _install_audit_hook()
    _is_patching = True
    try:
        yield
    finally:
        _is_patching = False


@cache
def _install_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _is_patching and event == "compile" and isinstance(arguments[0], str | bytes | ast.AST):
            _compiled_by_patches.append(arguments[0])

    sys.addaudithook(hook)


def remember(code: CodeType, text: str) -> None:
    _given[id(code)] = code, text


def text_of(code: CodeType) -> str | None:
    if id(code) not in _given:
        path = Path(code.co_filename)
        own = [path.read_text("utf-8")] if path.is_file() else []
        for source in (*own, *reversed(_compiled_by_patches)):
            source = decode_source(source) if isinstance(source, bytes) else source
            if code in _functions(source, code.co_filename).get(code.co_qualname, ()):
                remember(code, source if isinstance(source, str) else ast.unparse(source))
                break
    return _given[id(code)][1] if id(code) in _given else None


def code_in(text: str, qualname: str, like: CodeType) -> CodeType | None:
    """The code with this name. Of several, such as overloads, the one nearest to `like`."""
    named = _functions(text, like.co_filename).get(qualname, ())
    return min(named, key=lambda c: abs(c.co_firstlineno - like.co_firstlineno), default=None)


def released(module: str) -> str:
    """A vLLM module's source in the installed release, even if a source tree runs over it."""
    path = _installed().joinpath(*module.split(".")[1:]).with_suffix(".py")
    return path.read_text("utf-8") if module.startswith("vllm.") and path.is_file() else ""


@cache
def changed_in_tree() -> tuple[str, str]:
    """The joined source of the vllm/v1 files that the tree has changed, before and after."""
    before, after = "", ""
    if (tree := Path(import_module("vllm").__path__[0])) != _installed():
        for path in sorted(tree.glob("v1/**/*.py")):
            twin = _installed() / path.relative_to(tree)
            was = twin.read_text("utf-8") if twin.is_file() else ""
            if was != (now := path.read_text("utf-8")):
                before, after = before + was, after + now
    return before, after


@cache
def _installed() -> Path:
    spec = PathFinder.find_spec("vllm")
    return Path(spec.origin if spec and spec.origin else str(import_module("vllm").__file__)).parent


@cache
def _functions(source: Any, filename: str) -> dict[str, list[CodeType]]:
    functions: dict[str, list[CodeType]] = {}
    # Not all that a patch compiles is a module.
    with suppress(SyntaxError, TypeError, ValueError):
        for code in nested_code(compile(source, filename, "exec", dont_inherit=True)):
            functions.setdefault(code.co_qualname, []).append(code)
    return functions


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)
