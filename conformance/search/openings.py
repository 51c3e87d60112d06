"""Beside the engine: what to try first on a new one, while its pool is empty.

Later on, most of what was cached is evicted before it is hit, and few requests run alone.
"""

from collections.abc import Sequence
from itertools import count
from random import Random

from conformance.model.caches import blocks_for_one
from conformance.search.client import Client
from conformance.search.moves import serve
from conformance.search.shapes import (
    PICKS,
    Begins,
    Children,
    Converses,
    Link,
    Shape,
    Trait,
    length_for,
    longest_prompt,
)
from conformance.trace.ops import Add, Finish, Prefix, ResetPrefixCache, Step

_STEPS_TO_STORE = 4
_SHARES_AN_OPENING, _GO_ON_TOGETHER = 0.4, 0.3
_SPARE_IF_TIGHT = 3  # blocks, with the null block


def open_engine(client: Client, seed: int) -> None:
    random, profile = Random(seed), client.profile
    shape = (
        Shape(random.randrange(PICKS), random.randrange(3), id=f"early{number}")
        for number in count(1)
    ).__next__
    if profile.caches_prefixes:
        if random.random() < _SHARES_AN_OPENING:
            _share_an_opening(client, (shape(), shape(), shape()), random.uniform(0.3, 0.9))
        else:
            sharing = Begins(0, "its prompt", at_least_one_more=random.random() < 0.5)
            _ask_twice(client, shape(), shape()._replace(trait=sharing))
        if profile.matches_inside_blocks or random.random() < _GO_ON_TOGETHER:
            _go_on_together(client, shape(), (shape(), shape()), random)
    if 0 < profile.blocks <= blocks_for_one(profile) + _SPARE_IF_TIGHT:
        for _ in range(2):
            _fill_the_pool(client, shape(), shape(), random)


def _fill_the_pool(client: Client, first: Shape, longest: Shape, random: Random) -> None:
    """vLLM starts only with room for any one request, however that comes by its tokens."""
    profile = client.profile
    session = Converses(random.randrange(4), random.choice((2, 2, 3)), stops=False)
    traits: list[Trait] = [session, session, Children(2), Children(3)]
    traits += [Begins(0, "its prompt", True)] * 3 * profile.caches_prefixes
    if isinstance(trait := random.choice(traits), Begins):
        serve(client, first)
        _leave_to_the_host(client)
    prompt = longest_prompt(profile) - random.choice(
        (0, 1, 2, random.randrange(profile.max_model_len // 2 + 1))
    )
    link = Link(random.choice(("nothing", "half", "whole blocks")))
    serve(client, longest._replace(trait=trait, link=link), prompt)


def _serve_half(client: Client, shape: Shape) -> Add:
    """It leaves room for another."""
    most = client.free_tokens() // 2
    return serve(client, shape, min(length_for(client.profile, shape.prompt), most))


def _leave_to_the_host(client: Client) -> None:
    if client.profile.offloads:
        client.do(Step(_STEPS_TO_STORE), ResetPrefixCache())


def _ask_twice(client: Client, first: Shape, again: Shape) -> None:
    add = _serve_half(client, first)
    _leave_to_the_host(client)
    serve(client, again, add.prompt)


def _share_an_opening(client: Client, shapes: Sequence[Shape], share: float) -> None:
    """One after another, as under one system prompt."""
    first, *others = shapes
    add = _serve_half(client, first)
    opening = Prefix(add.id, max(1, int(add.prompt * share)))
    for shape in others:
        prompt = min(opening.tokens + 1 + shape.prompt % 3, longest_prompt(client.profile))
        client.do(Add(shape.id, prompt, 1, prefix=opening), Finish(shape.id))


def _go_on_together(client: Client, first: Shape, others: Sequence[Shape], random: Random) -> None:
    """In one step, each as the one before, so that it may hit what that has yet to compute."""
    block, longest = client.profile.block_size, longest_prompt(client.profile)
    add = serve(client, first, random.randint(2, 2 * block + 1))
    for shape in others:
        prompt = min(max(2, add.prompt + random.randint(-block // 2, 2 * block)), longest)
        add = Add(shape.id, prompt, 1, prefix=Prefix(add.id, min(add.prompt, prompt)))
        client.do(add)
    client.do(Finish(add.id))
