"""A request runs on, though every client has its answer or has hung up."""

import re

from conformance.export.parts.serve_client import Clients

LASTS = False


async def symptom(clients: Clients) -> str | None:
    counts: set[str] = set()
    for _ in range(2):
        await clients.step(4)
        page = await clients.get("/metrics")
        counts.add(*re.findall(r"^vllm:generation_tokens_total\S* (\S+)", page, re.MULTILINE))
    return "tokens were generated for nobody" if len(counts) > 1 else None
