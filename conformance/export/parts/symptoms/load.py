"""A server at rest says that it has a load."""

import json

from conformance.export.parts.serve_client import Clients

LASTS = True  # so the next try takes another server


async def symptom(clients: Clients) -> str | None:
    await clients.step(100)
    load = json.loads(await clients.get("/load"))["server_load"]
    return f"/load was {load} at rest" if load else None
