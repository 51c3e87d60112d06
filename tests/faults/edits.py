"""Change one line of a loaded vLLM function, in memory. No file is touched."""

import inspect
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_originals = {}


class Edit(NamedTuple):
    function: str  # module:Class.method, below vllm
    old: str
    new: str


def resolve(name):
    module, _, qualname = name.partition(":")
    found = import_module(f"vllm.{module}")
    for part in qualname.split("."):
        found = getattr(found, part)
    return inspect.unwrap(getattr(found, "__func__", found))


def apply(edit):
    function = resolve(edit.function)
    assert function not in _originals, f"a second edit of {edit.function} would undo the first"
    lines, first = inspect.getsourcelines(function)
    body = "".join(lines)
    assert edit.old in body, f"{edit.function} has no {edit.old!r}"
    module = Path(function.__code__.co_filename).read_text().splitlines(keepends=True)
    module[first - 1 : first - 1 + len(lines)] = [body.replace(edit.old, edit.new, 1)]
    swap_code(function, "".join(module))


def swap_code(function, module_source):
    """Give a function the code that it has in this version of its module."""
    old = function.__code__
    compiled = compile(module_source, old.co_filename, "exec", dont_inherit=True)
    _originals.setdefault(function, old)
    function.__code__ = next(
        code
        for code in _nested(compiled)
        if (code.co_qualname, code.co_firstlineno) == (old.co_qualname, old.co_firstlineno)
    )


def undo_all():
    while _originals:
        function, code = _originals.popitem()
        function.__code__ = code


def _nested(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
