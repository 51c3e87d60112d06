"""Join modules of `parts/` into one file, and drop the code that it does not use.

Imports of other parts are removed, since they are now in the same file. Conditions on the names in
`parts.given` are evaluated, and each of those names that is still used becomes a constant.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from conformance.export.folding import folded
from conformance.export.literals import assigned, packed

PARTS = Path(__file__).with_name("parts")
Import = tuple[str, str]  # a module, and a name in it or ""


class Piece(NamedTuple):
    code: str
    imports: frozenset[Import] = frozenset()


class Assembly(NamedTuple):
    standard_imports: list[str]
    other_imports: list[str]
    constants: list[str]
    code: str


def cut(path: Path, given: Mapping[str, object]) -> Piece:
    source = folded(path.read_text("ascii"), given)
    imports: set[Import] = set()
    start = 0
    for statement in ast.parse(source).body:
        match statement:
            case ast.Import(aliases):
                imports.update((alias.name, "") for alias in aliases)
            case ast.ImportFrom(str(module), aliases) if not module.startswith("conformance."):
                imports.update((module, alias.name) for alias in aliases)
            case ast.ImportFrom() | ast.Expr(ast.Constant()):
                pass
            case _:
                break
        start = statement.end_lineno or 0
    code = "\n".join(source.split("\n")[start:]).strip()
    return Piece(re.sub(r"\bhooks\.|  # noqa.*", "", code), frozenset(imports))


def part(name: str, given: Mapping[str, object]) -> Piece:
    return cut(PARTS / f"{name}.py", given)


def names_in(source: str) -> set[str]:
    """The functions that the source defines, and the variables and attributes that it uses."""
    tree = ast.parse(source)
    defined = (node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {*defined, *_mentioned([tree])}


def assemble(pieces: Iterable[Piece], given: Mapping[str, object]) -> Assembly:
    codes, imports = zip(*pieces, strict=True)
    code = _without_unused("\n\n\n".join(filter(None, codes)))
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    by_module = defaultdict(list)
    for module, name in sorted(set().union(*imports)):
        if (name or module) in used:
            by_module[module, bool(name)].append(name)
    lines: dict[bool, list[str]] = {True: [], False: []}
    for (module, has_names), names in sorted(by_module.items(), key=lambda each: each[0][::-1]):
        line = f"from {module} import {', '.join(names)}" if has_names else f"import {module}"
        if "\n" in (wrapped := packed(f"from {module} import (", names, ")")):
            line = wrapped
        lines[module.partition(".")[0] in sys.stdlib_module_names].append(line)
    constants = [assigned(name, value) for name, value in given.items() if name in used]
    return Assembly(lines[True], lines[False], constants, code)


def _without_unused(source: str) -> str:
    """Drop each variable, function, class and method that nothing reaches."""
    statements = ast.parse(source).body
    methods = [
        node for each in statements if isinstance(each, ast.ClassDef) for node in _methods(each)
    ]
    unused = {each: name for each in (*statements, *methods) if (name := _defined(each))}
    reached = [each for each in statements if each not in unused]
    for statement in reached:
        own = [statement]
        if isinstance(statement, ast.ClassDef):
            own = [each for each in statement.body if each not in _methods(statement)]
        mentioned = set(_mentioned(own))
        reached += (found := [each for each, name in unused.items() if name in mentioned])
        for each in found:
            del unused[each]
    lines: list[str | None] = list(source.split("\n"))
    for each in unused:
        # The blank line before a method is removed with it.
        first, last = each.lineno - 1 - (each in methods), each.end_lineno or 0
        lines[first:last] = [None] * (last - first)
    kept = "\n".join(line for line in lines if line is not None)
    return re.sub(r"\n{4,}", "\n\n\n", kept).strip()


def _methods(cls: ast.ClassDef) -> list[ast.stmt]:
    return [n for n in cls.body if isinstance(n, ast.FunctionDef) and n.name != "__init__"]


def _mentioned(trees: Iterable[ast.AST]) -> Iterator[str]:
    for tree in trees:
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name) | ast.Attribute(attr=name):
                    yield name


def _defined(statement: ast.stmt) -> str | None:
    match statement:
        case (
            ast.FunctionDef(name=name, decorator_list=[])
            | ast.ClassDef(name=name)
            | ast.Assign(targets=[ast.Name(id=name)])
            | ast.AnnAssign(target=ast.Name(id=name))
        ) if not name.startswith("test_"):
            return name
    return None
