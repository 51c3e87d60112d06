"""Faults made mechanically: drop a statement, flip a comparison, or shift by one."""

import ast
import re
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import NamedTuple

from conformance.engines import edits

_FLIPS = {
    ast.Lt: ast.GtE,
    ast.GtE: ast.Lt,
    ast.Gt: ast.LtE,
    ast.LtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
# Code about these runs, but has nothing to act on without the feature.
_UNUSED_FEATURES = re.compile(
    r"stat(?!e|us)|metric|event|logg|trac|encoder|connector|kv_transfer|kv_fetch|parked|lora"
    r"|grammar|structured|mm_|pooling|offload|admission|watermark|weight_version|time"
)


class Mutant(NamedTuple):
    function: str
    line: int
    column: int
    kind: str  # drop, flip or shift

    @property
    def name(self):
        return f"mutant {self.function} {self.line} {self.column} {self.kind}"

    @classmethod
    def named(cls, name):
        _, function, line, column, kind = name.split()
        return cls(function, int(line), int(column), kind)


def _kind_of(node):
    if isinstance(node, ast.AugAssign | ast.Delete):
        return "drop"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return "drop"
    if isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Name | ast.Tuple):
        return "drop"
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _FLIPS:
        return "flip"
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.FloorDiv):
        return "shift"
    return None


def _changed(node, kind):
    if kind == "drop":
        # A method that calls super() has a cell for its class, which the new code must have too.
        return "super" if "super()" in ast.unparse(node) else "pass"
    if kind == "flip":
        flipped = ast.Compare(node.left, [_FLIPS[type(node.ops[0])]()], node.comparators)
        return ast.unparse(flipped)
    return f"({ast.unparse(node)} + 1)"


def _nodes(tree):
    """Every node of a function but those in its assertions, which change nothing when they hold."""
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, ast.Assert):
            yield child
            yield from _nodes(child)


def draw(executed, count, seed):
    """`executed` maps each file's path to the lines of it that a search ran."""
    candidates = {"drop": [], "flip": [], "shift": []}
    for path, lines in sorted(executed.items()):
        module = path.rpartition("/vllm/")[2].removesuffix(".py").replace("/", ".")
        classes = [n for n in ast.parse(Path(path).read_text()).body if isinstance(n, ast.ClassDef)]
        for cls, method in [(each, member) for each in classes for member in each.body]:
            if not isinstance(method, ast.FunctionDef) or method.name.startswith("__"):
                continue
            if any(ast.unparse(each) == "property" for each in method.decorator_list):
                continue
            # Most of a worker's code starts it up or feeds the model.
            if ".worker." in module and "request" not in method.name:
                continue
            for node in _nodes(method):
                kind = _kind_of(node)
                if kind and node.lineno == node.end_lineno and node.lineno in lines:
                    function = f"{module}:{cls.name}.{method.name}"
                    if not _UNUSED_FEATURES.search(f"{method.name} {ast.unparse(node)}"):
                        candidates[kind].append(
                            Mutant(function, node.lineno, node.col_offset, kind)
                        )
    random = Random(seed)
    drawn = [random.sample(found, min(len(found), count)) for found in candidates.values()]
    return [mutant for turn in zip_longest(*drawn) for mutant in turn if mutant][:count]


def apply(mutant, changes):
    function = edits.resolve(mutant.function)
    source = Path(function.__code__.co_filename).read_text()
    node = next(
        node
        for node in ast.walk(ast.parse(source))
        if _kind_of(node) == mutant.kind and (node.lineno, node.col_offset) == mutant[1:3]
    )
    lines = source.splitlines(keepends=True)
    line = lines[node.lineno - 1]
    changed = _changed(node, mutant.kind)
    lines[node.lineno - 1] = line[: node.col_offset] + changed + line[node.end_col_offset :]
    changes.swap_code(function, "".join(lines))
