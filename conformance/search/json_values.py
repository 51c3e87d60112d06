"""Draw a value of a JSON schema, as a client that keeps to the app's OpenAPI document might."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from conformance.drive.surface import Schema, reaches_out

# None is a path, an address or a template that does anything.
_TEXTS = ("a", "a", "f", "c", "{}", "")
_WHOLE, _REAL = (-1, 0, 1, 2, 3, 8), (0.0, 0.5, 1.0, 1.5)
_BOUNDS = {"minimum": "__ge__", "maximum": "__le__"}
_BOUNDS |= {"exclusiveMinimum": "__gt__", "exclusiveMaximum": "__lt__"}
_DEEPEST = 6  # below this nothing optional is drawn, since a schema may contain itself


def alternatives(schema: Schema, named: Mapping[str, Schema]) -> Iterator[Schema]:
    if "$ref" in schema:
        yield from alternatives(named[schema["$ref"].rpartition("/")[2]], named)
    elif choices := schema.get("anyOf") or schema.get("oneOf"):
        yield from (each for choice in choices for each in alternatives(choice, named))
    elif not any(map(reaches_out, schema.get("required", ()))):
        yield schema


def draw(random: Random, schema: Schema, named: Mapping[str, Schema], depth: int = 0) -> Any:
    kinds = list(alternatives(schema, named)) or [{"type": "null"}]
    weights = [1 if each.get("type") == "null" else 4 for each in kinds]
    (kind,) = random.choices(kinds, weights)
    if "const" in kind or "enum" in kind:
        return random.choice(kind.get("enum") or [kind["const"]])
    match kind.get("type"):
        case "null":
            return None
        case "boolean":
            return not schema["default"] if "default" in schema else random.random() < 0.5
        case "integer" | "number" as sort:
            numbers = _WHOLE if sort == "integer" else _REAL
            return random.choice([each for each in numbers if _fits(each, kind)] or numbers)
        case "array":
            length = random.choice((0, 1, 1, 1, 1, 2, 2, 3)) * (depth < _DEEPEST)
            return [draw(random, kind.get("items", {}), named, depth + 1) for _ in range(length)]
        case "object":
            return _object(random, kind, named, depth + 1)
        case _:
            return random.choice(_TEXTS)


def _fits(number: float, schema: Schema) -> bool:
    return all(getattr(float(number), _BOUNDS[k])(schema[k]) for k in _BOUNDS if k in schema)


def _object(random: Random, schema: Schema, named: Mapping[str, Schema], depth: int) -> object:
    fields, required = schema.get("properties", {}), schema.get("required", ())
    share = min(0.5, 2 / max(1, len(fields))) * (depth < _DEEPEST)
    return {
        name: draw(random, field, named, depth)
        for name, field in fields.items()
        if name in required or (not reaches_out(name) and random.random() < share)
    }
