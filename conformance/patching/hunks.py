"""Where a build's source differs from its baseline's, and edits that take such a hunk back."""

import ast
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import NamedTuple

from conformance.patching.edits import Edit

# Where a request's state is handled. Models and kernels are most of vLLM, and are not.
_FOLDERS = (
    *("v1", "config", "lora", "multimodal", "distributed/kv_transfer"),
    *("entrypoints", "renderers", "parser"),
)
_COMPARED = ("*.py", "distributed/kv_*.py", *(f"{folder}/**/*.py" for folder in _FOLDERS))


class Hunk(NamedTuple):
    file: str  # below vllm/
    start: int  # with `end`, a slice of the file's lines as they are now
    end: int
    was: tuple[str, ...]

    @property
    def lines(self) -> range:
        """For a deletion, the line that follows it."""
        return range(self.start + 1, max(self.end, self.start + 1) + 1)


def hunks(root: str, base: str, more_files: Iterable[str] = ()) -> list[Hunk]:
    paths = (path for pattern in _COMPARED for path in Path(root).glob(pattern))
    files = sorted({*more_files, *(str(path.relative_to(root)) for path in paths)})
    return [hunk for file in files for hunk in _hunks_of(root, base, file)]


def _hunks_of(root: str, base: str, file: str) -> Iterator[Hunk]:
    before, now = lines_of(Path(base, file)), lines_of(Path(root, file))
    if before != now:
        for how, was, was_end, start, end in SequenceMatcher(None, before, now).get_opcodes():
            if how != "equal":
                yield Hunk(file, start, end, tuple(before[was:was_end]))


def lines_of(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as source:
        return source.readlines()


def taking_back(root: str, hunk: Hunk) -> Edit | None:
    """None unless it lies within one function."""
    lines = lines_of(path := Path(root, hunk.file))
    for name, span in functions_in(path).items():
        if span.start <= hunk.start and hunk.end <= span.stop:
            earlier = *lines[span.start : hunk.start], *hunk.was, *lines[hunk.end : span.stop]
            module = hunk.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            return Edit(f"{module}:{name}", "".join(lines[span]), "".join(earlier), is_literal=True)
    return None


def functions_in(path: Path) -> dict[str, slice]:
    """The lines of each function and method, from its `def` on. Of overloads, the last."""

    def below(node: ast.AST, prefix: str) -> Iterator[tuple[str, slice]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                yield prefix + child.name, slice(child.lineno - 1, child.end_lineno)
            elif isinstance(child, ast.ClassDef):
                yield from below(child, f"{prefix}{child.name}.")

    return dict(below(parsed(path), ""))


def parsed(path: Path) -> ast.Module:
    return _parsed("".join(lines_of(path)))


@cache
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])
