"""Beside the engine: play operations that were made on another, as far as they are lawful here."""

from collections.abc import Iterable
from dataclasses import replace

from conformance.observation.profile import Feature
from conformance.search.client import Client
from conformance.search.shapes import longest_prompt
from conformance.trace.ops import LATER, Abort, Add, Append, EndInput, Op, Step, Transfer


def play(client: Client, ops: Iterable[Op]) -> None:
    for op in ops:
        if client.run.stopped:
            return
        if fitted := _fitted(client, op):
            client.do(fitted)


def _fitted(client: Client, op: Op) -> Op | None:
    profile = client.profile
    match op:
        case Add():
            return None if any(client.is_open(a.id) for a in op.singles()) else _add(client, op)
        case Append() | EndInput():
            call = client.ledger.latest_call.get(op.id)
            if not (call and call.facts.resumable):
                return None
            if isinstance(op, Append):
                return replace(op, prompt=min(op.prompt, longest_prompt(profile)))
        case Transfer(rank=int(rank)):
            return op if rank < profile.workers else replace(op, rank=None)
        case Step() if not client.can(op):
            return Step(op.times)
        case Abort() if not client.can(op):
            return Abort(op.id)
    return op


def _add(client: Client, add: Add) -> Add:
    profile = client.profile
    # An illegal length stays as it is, and one that was legal elsewhere is cut.
    if add.prompt > profile.max_model_len + 1 or profile.admits(add.prompt):
        add = add.with_prompt(min(add.prompt, longest_prompt(profile)))
    if not all(image.tokens <= profile.largest_image for image in add.images):
        add = replace(add, images=())
    while not profile.admits_images(add.images):
        add = replace(add, images=add.images[:-1])
    if add.count:
        add = replace(add, count=min(add.count, 2 * profile.max_num_seqs + 1))
    add = replace(add, n=min(add.n, profile.max_num_seqs))
    if profile.pools:
        add = replace(add, max_tokens=1)
    if Feature.SCRIPT not in profile.features:
        add = replace(add, remote=0, unsure=0, sends=False, bad_block=None, load=LATER)
    add = replace(add, prefill=add.prefill and Feature.PAIR in profile.features)
    if Feature.CACHE_EVENTS not in profile.features:
        add = replace(add, reports_hits=False)
    return add if client.can(add) else Add(add.id, add.prompt, add.max_tokens, prefix=add.prefix)
