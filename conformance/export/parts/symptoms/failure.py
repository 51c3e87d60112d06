"""A request fails, or the server dies under it."""

from conformance.export.parts.serve_client import Clients

LASTS = False


async def symptom(clients: Clients) -> str | None:
    return f"a client got {clients.failures[0]}" if clients.failures else None
