"""Clients are told of other hits than the prefix cache had."""

import re

from conformance.export.parts.serve_client import Clients

LASTS = True  # so the next try takes another server


async def symptom(clients: Clients) -> str | None:
    await clients.step(100)
    page = await clients.get("/metrics")
    hits = float(*re.findall(r"^vllm:prefix_cache_hits_total\S* (\S+)", page, re.MULTILINE))
    usages = (reply[-1].get("usage") or {} for reply in clients.replies)
    told = sum((each.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for each in usages)
    return f"clients were told of {told} cached tokens of {hits:.0f}" if told != hits else None
