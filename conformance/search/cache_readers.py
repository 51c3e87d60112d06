"""Beside the engine: requests that read what the cache may hold wrongly.

A block that is spoiled harms only a later request with the same prefix. In a small pool it is
mostly evicted before chance sends one.
"""

from dataclasses import replace
from itertools import count

from conformance.check.requests import Call
from conformance.search.client import Client
from conformance.search.shapes import longest_prompt
from conformance.trace.ops import Add, Finish, Prefix, ResetPrefixCache

_ASKED_AGAIN = 3


def read_what_is_doubted(client: Client) -> None:
    """Of each request's doubted prefixes the shortest, since a hit on any other passes it."""
    ledger = client.ledger
    if not (shadow := ledger.shadow) or client.run.stopped:
        return
    lengths: dict[Call, int] = {}
    for name, _, length in shadow.entries.doubted(
        lambda name: shadow.own_tokens(name, ledger.latest_request[name].known_tokens)
    ):
        call = ledger.latest_request[name].call
        lengths[call] = min(length, lengths.get(call, length))
    for call, length in lengths.items():
        client.run.reached["doubted cache entries"] += 1
        _ask_for(client, call, length)


def close(client: Client, reloads: bool) -> None:
    """With `reloads`, the latest prompts come again once only the host can have them."""
    client.run.settle()
    read_what_is_doubted(client)
    if reloads and client.profile.offloads:
        client.run.settle()
        client.do(ResetPrefixCache())
        for call in client.ledger.calls[-_ASKED_AGAIN:]:
            if name := _ask_for(client, call, call.inputs[0]):
                client.do(Finish(name))


def _ask_for(client: Client, call: Call, length: int) -> str | None:
    calls, like = client.ledger.latest_call, call.facts
    if calls[like.id] is not call:
        return None
    names = (f"reader{number}" for number in count(1))
    name = next(each for each in names if each not in client.run.ledger_of(each).latest_call)
    add = Add(name, length + 1, 1, prefix=Prefix(like.id, length), salt=like.salt)
    add = replace(add, adapter=like.adapter, images=like.images, embeds=like.embeds)
    client.do(add.with_prompt(min(add.prompt, longest_prompt(client.profile))))
    return name
