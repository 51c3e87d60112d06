"""Faults made mechanically: drop a statement, flip a comparison, or shift by one."""

import ast
import re
from pathlib import Path
from random import Random
from typing import NamedTuple

from conformance.patching import edits

_FLIPS = {
    ast.Lt: ast.GtE,
    ast.GtE: ast.Lt,
    ast.Gt: ast.LtE,
    ast.LtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_HARMLESS = {"classmethod", "staticmethod"}
# No invariant reads statistics, logs or cache events.
_ONLY_REPORTS = re.compile(
    r"stat(?!e|us)|metric|event|logg|trac|_ts\b|timestamp|monotonic|fetch_stage|get_usage|observe"
    r"|iteration_details|new_hashes"
)
_REPORTS_ARE_ON = re.compile(r"[\w.]*(stats|_events|iteration_details)( is not None)?")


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
    """Every node of a function but those in its assertions, which change nothing when they hold.

    Nor those that run only if something is to be reported.
    """
    is_guard = isinstance(tree, ast.If) and _REPORTS_ARE_ON.fullmatch(ast.unparse(tree.test))
    for child in tree.orelse if is_guard else ast.iter_child_nodes(tree):
        if not isinstance(child, ast.Assert):
            yield child
            yield from _nodes(child)


def _functions(path):
    """Each that can be changed in memory, with its name in its module."""
    top = ast.parse(Path(path).read_text()).body
    classes = [node for node in top if isinstance(node, ast.ClassDef)]
    for owner, body in [("", top), *((f"{each.name}.", each.body) for each in classes)]:
        for node in body:
            is_plain = isinstance(node, ast.FunctionDef) and not node.name.startswith("__")
            if is_plain and {ast.unparse(each) for each in node.decorator_list} <= _HARMLESS:
                yield owner + node.name, node


def candidates(executed):
    """`executed` maps each file's path to the lines of it that a search ran."""
    for path, lines in sorted(executed.items()):
        module = path.rpartition("/vllm/")[2].removesuffix(".py").replace("/", ".")
        for name, function in _functions(path):
            # Most of a worker's code starts it up or feeds the model.
            if ".worker." in module and "request" not in function.name:
                continue
            for node in _nodes(function):
                kind = _kind_of(node)
                is_run = kind and node.lineno == node.end_lineno and node.lineno in lines
                if is_run and not _ONLY_REPORTS.search(f"{function.name} {ast.unparse(node)}"):
                    yield Mutant(f"{module}:{name}", node.lineno, node.col_offset, kind)


def draw(executed, count, seed):
    """A longer draw begins as a shorter one does."""
    found = list(dict.fromkeys(candidates(executed)))
    Random(seed).shuffle(found)
    return found[:count]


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
