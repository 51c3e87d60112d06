"""A fix that is applied in memory, as a diff of vLLM's source."""

import ast
from collections.abc import Iterable
from difflib import unified_diff
from pathlib import Path
from typing import NamedTuple

from conformance.patching.edits import Edit


class Patch(NamedTuple):
    places: tuple[str, ...]  # each function that it changes, with its file and line
    diff: str


def patch_for(edits: Iterable[Edit], root: str) -> Patch | None:
    """None if this source lacks any of the text. `root` is the folder of vLLM's package."""
    before: dict[str, str] = {}
    after: dict[str, str] = {}
    places = []
    pending = list(edits)
    while pending:
        function, old, new, otherwise, _ = pending.pop(0)
        module, _, name = function.partition(":")
        file = f"{module.replace('.', '/')}.py"
        if file not in before:
            path = Path(root, file)
            before[file] = after[file] = path.read_text("utf-8") if path.is_file() else ""
        if (at := _offset(after[file], name, old)) is None:
            if not otherwise:
                return None
            pending.insert(0, otherwise)
            continue
        line = 1 + before[file].count("\n", 0, _offset(before[file], name, old) or at)
        places.append(f"{name} (vllm/{file}, line {line})")
        after[file] = after[file][:at] + new + after[file][at + len(old) :]
    lines = (
        line
        for file in before
        for line in unified_diff(
            before[file].splitlines(True),
            after[file].splitlines(True),
            f"a/vllm/{file}",
            f"b/vllm/{file}",
            n=2,
        )
    )
    return Patch(tuple(places), "".join(lines))


def _offset(source: str, qualified_name: str, text: str) -> int | None:
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef = ast.parse(source)
    for part in qualified_name.split("."):
        named = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        found = [each for each in node.body if isinstance(each, named) and each.name == part]
        if not found:
            return None
        node = found[-1]
    assert not isinstance(node, ast.Module)
    lines = source.split("\n")
    start, end = (len("\n".join(lines[:line])) for line in (node.lineno - 1, node.end_lineno))
    return at if (at := source.find(text, start, end)) >= 0 else None
