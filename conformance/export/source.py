"""Put values into Python source as literals, and take out what the source does not use."""

import ast
import math
import re

from conformance.trace.errors import BadInput, shown


class Code(str):
    """Source of our own making. Any other value goes into a script as a literal."""


def literal(value: object) -> Code:
    match value:
        case Code():
            return value
        case str():
            spelled = repr(value)
            return Code(spelled if '"' in value else f'"{spelled[1:-1]}"')
        case float() if not math.isfinite(value):
            return Code(f'float("{value}")')
        case None | int() | float():
            return Code(repr(value))
        case list():
            return Code(f"[{', '.join(map(literal, value))}]")
        case tuple() if len(value) > 1:
            return Code(f"({', '.join(map(literal, value))})")
        case dict():
            return Code(f"{{{', '.join(_pairs(value))}}}")
    raise BadInput(f"{shown(value)} cannot be written in a script")


def spread(table: dict[object, object]) -> Code:
    """A dict with one entry to a line."""
    return Code("{\n" + "".join(f"    {pair},\n" for pair in _pairs(table)) + "}")


def _pairs(table: dict[object, object]) -> list[str]:
    return [f"{literal(key)}: {literal(item)}" for key, item in table.items()]


def names_in(source: str) -> set[str]:
    """The functions that it defines, and the variables and attributes that it mentions."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name) | ast.Attribute(attr=name):
                names.add(name)
    return names


def without_unused(source: str, keep: str) -> str:
    """Drop each top-level import, variable and function that nothing reaches, except `keep`."""
    statements = ast.parse(source).body
    unused = {name: each for each in statements if (name := _defined(each)) not in (None, keep)}
    reached = [each for each in statements if each not in unused.values()]
    for statement in reached:
        mentioned = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
        reached += [unused.pop(name) for name in mentioned if name in unused]
    dropped = {
        number
        for each in unused.values()
        for number in range(each.lineno, (each.end_lineno or each.lineno) + 1)
    }
    lines = (line for number, line in enumerate(source.split("\n"), 1) if number not in dropped)
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines))


def _defined(statement: ast.stmt) -> str | None:
    match statement:
        case (
            ast.FunctionDef(name=name, decorator_list=[])
            | ast.Import(names=[ast.alias(name=name)])
            | ast.Assign(targets=[ast.Name(id=name)])
        ):
            return name
    return None
