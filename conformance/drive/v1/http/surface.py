"""Read the routes, and the fields that each takes, from the app's own OpenAPI document."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.launchers.app import build_app

from conformance.drive.surface import BodyFields, Names, Values, reaches_out, sorted_out
from conformance.drive.v1.http.app import default_arguments
from conformance.trace.routes import BODY_FIELDS, REQUEST_ROUTES, ROUTES
from conformance.trace.surface import CALLS, NONE

_WHOLE, _REAL = (-1, 0, 1, 2, 3, 8), (0.0, 0.5, 1.0, 1.5)
_BOUNDS = {"minimum": "__ge__", "maximum": "__le__"}
_BOUNDS |= {"exclusiveMinimum": "__gt__", "exclusiveMaximum": "__lt__"}


def _document() -> Any:
    """Of a server whose model has every task."""
    model = SimpleNamespace(enable_sleep_mode=True, get_pooling_task=lambda _: "embed")
    tasks = ("generate", "embed", "classify", "transcription", "realtime")
    return build_app(default_arguments(), tasks, model).openapi()


def routes() -> Names:
    driven = {*ROUTES.by_hand, *(call.path for call in CALLS.values())}
    driven |= {path for name, route in REQUEST_ROUTES.items() for path in (name, *route.then)}
    return sorted_out(_document()["paths"], driven, ROUTES.left_out)


def body_fields() -> BodyFields:
    document = _document()
    schemas, paths = document["components"]["schemas"], document["paths"]

    def of(path: str) -> dict[str, Any]:
        content = paths[path]["post"].get("requestBody", {}).get("content", {})
        kinds = _alternatives(content.get("application/json", {}).get("schema", {}), schemas)
        return {name: each for kind in kinds for name, each in kind.get("properties", {}).items()}

    found = {}
    for path, route in REQUEST_ROUTES.items():
        if paths.keys() >= {path, *route.then}:
            fields = {
                name: _values(name, route.dialect, s, schemas) for name, s in of(path).items()
            }
            found[path] = {name: values for name, values in fields.items() if values}
    return found


def _alternatives(schema: dict[str, Any], schemas: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "$ref" in schema:
        yield from _alternatives(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    elif choices := schema.get("anyOf") or schema.get("oneOf"):
        yield from (each for choice in choices for each in _alternatives(choice, schemas))
    else:
        yield schema


def _values(name: str, dialect: str, schema: dict[str, Any], schemas: dict[str, Any]) -> Values:
    known = BODY_FIELDS.values
    if given := known.get(f"{dialect}.{name}") or known.get(name):
        return tuple(None if each == NONE else each for each in given)
    if name in BODY_FIELDS.by_hand or name in BODY_FIELDS.left_out or reaches_out(name):
        return ()
    values = [value for each in _alternatives(schema, schemas) for value in _of_type(each)]
    others = tuple(each for each in values if "default" not in schema or each != schema["default"])
    return others if any(each is not None for each in values) else ()


def _of_type(schema: dict[str, Any]) -> list[Any]:
    if "enum" in schema:
        return list(schema["enum"])
    kinds: dict[object, Any] = {"boolean": (True, False), "null": (None,)}
    kinds |= {"integer": _WHOLE, "number": _REAL}
    return [
        each
        for each in kinds.get(schema.get("type"), ())
        if all(getattr(float(each), _BOUNDS[key])(schema[key]) for key in _BOUNDS if key in schema)
    ]
