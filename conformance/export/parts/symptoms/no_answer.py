"""A request is never answered."""

from conformance.export.parts.serve_client import Clients

LASTS = False


async def symptom(clients: Clients) -> str | None:
    waiting = [name for name, task in clients.tasks.items() if not task.done()]
    return f'"{waiting[0]}" got no answer' if waiting else None
