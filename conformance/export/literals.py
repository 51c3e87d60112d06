"""Write values as Python literals, and wrap them to vLLM's line length."""

import math
from collections.abc import Iterable

from conformance.errors import BadInput, shown

WIDTH = 88  # vLLM's


class Code(str):
    """Python source that we generated. Any other string is quoted when it goes into a script."""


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


def assigned(name: str, value: object) -> str:
    if isinstance(value, dict):
        return packed(f"{name} = {{", _pairs(value), "}")
    return f"{name} = {literal(value)}"


def keywords(table: dict[str, object]) -> list[str]:
    return [f"{name}={literal(value)}" for name, value in table.items()]


def packed(opening: str, items: Iterable[str], closing: str) -> str:
    """Join the items with commas, on as few lines as possible."""
    indent = " " * (4 + len(opening) - len(opening.lstrip()))
    lines, gap = [opening], ""
    for item in items:
        if len(f"{lines[-1]}{gap}{item}{closing}") <= WIDTH:
            lines[-1] += gap + item
        else:
            lines[-1] += gap.strip()
            lines.append(indent + item)
        gap = ", "
    return "\n".join(lines) + closing


def _pairs(table: dict[object, object]) -> list[str]:
    return [f"{literal(key)}: {literal(item)}" for key, item in table.items()]
