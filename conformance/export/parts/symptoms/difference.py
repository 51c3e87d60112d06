"""A stream, or the token-in routes, come to another answer than one whole response has."""

from collections.abc import Iterator
from typing import Any

from conformance.export.parts.given import FIELDS
from conformance.export.parts.serve_client import Clients

LASTS = False


def values(part: Any) -> Iterator[Any]:
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if key in FIELDS and value:
            yield from value if isinstance(value, str | list) else [value]
        elif isinstance(value, dict | list):
            yield from values(value)


async def symptom(clients: Clients) -> str | None:
    for name, task in clients.tasks.items():
        whole = clients.tasks.get(f"{name}, whole")
        if whole and not task.cancelled() and (reply := task.result()) and whole.result():
            # The last event of a streamed response has all of it.
            ours = list(values(reply[-1:] if "response" in reply[-1] else reply))
            if ours != (right := list(values(whole.result()))):
                return f"{FIELDS[0]} came to {ours!s:.80}, and is {right!s:.80} in the whole answer"
    return None
