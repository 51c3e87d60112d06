"""What each kind of cache may hold, and what a hit on it needs. Blocks hold four tokens."""

from dataclasses import replace

import pytest

from conformance.check.caches import caches_of
from conformance.check.caches.base import Cache, Need, Sizes
from conformance.check.requests import Call, Request
from conformance.observation.facts import RequestFacts
from conformance.observation.profile import Checkpoints, Group, Profile

CHECKPOINTS = Checkpoints(4, 4, 4)


def cache(kind, details=None, **more):
    groups = (Group(kind, 4, details),)
    return caches_of(Profile(4, 64, 4, 64, 64, 32, 4, groups, frozenset(), "pending", **more))[0]


def request(reached, answered=0, furthest=None, starts=()):
    call = Call(RequestFacts("a", 30, 9), "a", (8,) * 30, answered=answered)
    call.requests = (Request("a", "a", call, 0),)
    return replace(call.requests[0], reached=reached, furthest=furthest or reached, starts=starts)


@pytest.mark.parametrize(
    ("model", "holder", "blocks"),
    [
        (cache("attention"), request(8), 2),
        (cache("attention"), request(9), 3),
        (cache("attention", lookahead=2), request(7), 3),
        (cache("attention"), request(4, furthest=20), 1),
        (cache("attention"), request(4, answered=1, furthest=20), 5),
        (cache("attention", reserves_prompt=True), request(4), 8),
        (cache("sliding window", 6), request(30, starts=(29,)), 2),
        (cache("sliding window", 7), request(30, starts=(29,)), 3),
        (cache("sliding window", 6, in_flight=2), request(30, starts=(29, 20)), 5),
        (cache("chunked local", 8), request(25, starts=(24,)), 1),
        (cache("chunked local", 8), request(25, starts=(23,)), 3),
        (cache("fixed state"), request(30), 1),
        (cache("fixed state", lookahead=2), request(30), 3),
        (cache("moving state"), request(30), 3),
        (cache("moving state", in_flight=2), request(30), 4),
        (cache("moving state", CHECKPOINTS, in_flight=2), request(30), 6),
        (cache("moving state", lookahead=2), request(30), 5),
        (cache("moving state", lookahead=2), request(30, answered=1), 7),
    ],
)
def test_what_a_request_may_hold(model, holder, blocks):
    assert model.most_blocks(holder) == blocks


@pytest.mark.parametrize(
    ("kind", "length", "needs"),
    [
        ("attention", 8, [Need(0, 0, 4), Need(1, 4, 8)]),
        ("attention", 5, [Need(0, 0, 4), Need(1, 4, 5)]),
        ("sliding window", 12, [Need(1, 5, 8), Need(2, 8, 12)]),
        ("chunked local", 12, [Need(2, 8, 12)]),
        ("chunked local", 16, []),
        ("fixed state", 9, [Need(0, 8, 9)]),
        ("moving state", 8, [Need(1, 7, 8)]),
        ("moving state", 9, [Need(2, 8, 9)]),
    ],
)
def test_what_a_hit_needs(kind, length, needs):
    assert list(cache(kind, 8).hit_needs(length)) == needs


@pytest.mark.parametrize("kind", Cache.KINDS)
def test_every_kind_says_truly_whether_it_grows_and_needs_nothing_to_begin(kind):
    model = cache(kind, 8)
    assert model.grows == (model.most_blocks(request(30)) > model.most_blocks(request(1)))
    short, long = (model.blocks_to_start(Sizes(4, length, 8, 0, True)) for length in (4, 36))
    assert model.grows == (long > short)
    assert list(model.hit_needs(0)) == []
