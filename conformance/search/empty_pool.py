"""Beside the engine: what to try first on a new one, while its pool is empty.

Later on, most of what was cached is evicted before it is hit, and few requests run alone.
"""

from collections.abc import Callable, Sequence
from itertools import count, cycle, islice
from random import Random

from conformance.check.caches import blocks_for_one
from conformance.check.caches.attention import Attention
from conformance.observation.profile import Feature, Profile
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
    longest_prompt,
)
from conformance.trace.ops import Add, Finish, Prefix, ResetPrefixCache, Step

_NewShape = Callable[[], Shape]
_STEPS_TO_STORE = 4
_GO_ON_TOGETHER = 0.3
_LONGEST_ANSWER, _ROUNDS_FOR_EACH = 18, 3
_AMPLE = 3  # requests of the greatest length
_SPARE_IF_TIGHT = 3  # blocks, with the null block


def open_engine(client: Client, seed: int) -> None:
    random, profile = Random(seed), client.profile
    shape = (
        Shape(random.randrange(PICKS), random.randrange(3), id=f"early{number}")
        for number in count(1)
    ).__next__
    if profile.caches_prefixes:
        ways = [_ask_twice, _share_an_opening, _go_on_from_the_answer]
        random.shuffle(ways)
        for number, way in enumerate(islice(cycle(ways), _rounds_for(profile))):
            if number:
                client.do(ResetPrefixCache(offloaded=profile.offloads))
            way(client, shape, random)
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


def _rounds_for(profile: Profile) -> int:
    """Each way of keeping a prefix has its own edges, and one length meets few of them."""
    if Feature.LOGPROBS in profile.features or profile.blocks < _AMPLE * blocks_for_one(profile):
        return 1
    is_sparse = any(group.kind != Attention.kind for group in profile.groups)
    ways = (is_sparse, profile.match_unit, profile.retention, profile.offloads)
    return _ROUNDS_FOR_EACH * (1 + sum(map(bool, ways)))


def _serve_part(client: Client, shape: Shape, random: Random, answer: int = 0) -> Add:
    """It leaves room for another, and fills a block if it can."""
    most = min(client.free_tokens() // 2, longest_prompt(client.profile) - 2) - answer
    prompt = random.randint(min(client.profile.block_size + 1, most // 2), max(most, most // 2))
    client.do(Finish((add := client.add(shape, prompt=prompt, max_tokens=answer)).id))
    return add


def _follow(client: Client, name: str, prefix: Prefix, more: int) -> None:
    prompt = min(prefix.tokens + more, longest_prompt(client.profile))
    prefix = Prefix(prefix.of, min(prefix.tokens, prompt))
    client.do(Add(name, prompt, 1, prefix=prefix), Finish(name))


def _leave_to_the_host(client: Client) -> None:
    if client.profile.offloads:
        client.do(Step(_STEPS_TO_STORE), ResetPrefixCache())


def _ask_twice(client: Client, shape: _NewShape, random: Random) -> None:
    add = _serve_part(client, shape(), random)
    _leave_to_the_host(client)
    more = random.choice((0, 1, client.profile.block_size + 1))
    _follow(client, shape().id, Prefix(add.id, add.prompt), more)


def _share_an_opening(client: Client, shape: _NewShape, random: Random) -> None:
    """One after another, as under one system prompt."""
    add = _serve_part(client, shape(), random)
    opening = Prefix(add.id, max(1, int(add.prompt * random.uniform(0.3, 0.9))))
    for most in (3 * client.profile.block_size, 3):
        _follow(client, shape().id, opening, random.randint(1, most))


def _go_on_from_the_answer(client: Client, shape: _NewShape, random: Random) -> None:
    """As a chat does."""
    answer = random.randint(2, min(client.profile.block_size + 2, _LONGEST_ANSWER))
    add = _serve_part(client, shape(), random, answer)
    _follow(client, shape().id, Prefix(add.id, add.prompt + answer), random.randint(1, 3))


def _go_on_together(client: Client, first: Shape, others: Sequence[Shape], random: Random) -> None:
    """In one step, each as the one before, so that it may hit what that has yet to compute."""
    block, longest = client.profile.block_size, longest_prompt(client.profile)
    add = serve(client, first, random.randint(2, 2 * block + 1))
    for shape in others:
        prompt = min(max(2, add.prompt + random.randint(-block // 2, 2 * block)), longest)
        add = Add(shape.id, prompt, 1, prefix=Prefix(add.id, min(add.prompt, prompt)))
        client.do(add)
    client.do(Finish(add.id))
