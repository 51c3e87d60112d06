"""Read the routes, and the fields that each takes, from the app's own OpenAPI document."""

from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.launchers.app import build_app

from conformance.drive.surface import Document, Names, sorted_out
from conformance.drive.v1.http.app import default_arguments
from conformance.trace.routes import REQUEST_ROUTES, ROUTES
from conformance.trace.surface import CALLS


def _document() -> Any:
    """Of a server whose model has every task."""
    model = SimpleNamespace(enable_sleep_mode=True, get_pooling_task=lambda _: "embed")
    tasks = ("generate", "embed", "classify", "transcription", "realtime")
    return build_app(default_arguments(), tasks, model).openapi()


def routes() -> Names:
    driven = {*ROUTES.by_hand, *(call.path for call in CALLS.values())}
    driven |= {path for name, route in REQUEST_ROUTES.items() for path in (name, *route.then)}
    return sorted_out(_document()["paths"], driven, ROUTES.left_out)


def document() -> Document:
    whole = _document()
    paths, bodies = whole["paths"], {}
    for path, route in REQUEST_ROUTES.items():
        if paths.keys() >= {path, *route.then}:
            content = paths[path]["post"].get("requestBody", {}).get("content", {})
            bodies[path] = content.get("application/json", {}).get("schema", {})
    return Document(bodies, whole["components"]["schemas"])
