"""Engines that pool: one vector for a prompt, or one for each of its tokens."""

import pytest

from conformance.errors import Unsupported
from conformance.findings.results import OF_SAMPLING
from conformance.trace.ops import Abort, Add, Finish, Prefix
from tests.harness import NEWEST, command_json
from tests.test_requests import SETTINGS, kinds, result_of

POOLING = {**SETTINGS, "runner": "pooling"}
TEXT = Prefix("text", 20)


def pooled(engine, *ops, front="sync", **settings):
    return result_of(engine, *ops, front=front, model="llama", settings=POOLING | settings)


@pytest.mark.parametrize(("backend", "front"), [("sim", "sync"), ("sim", "async"), ("cpu", "sync")])
def test_each_request_gets_its_own_vectors(engine_for, backend, front):
    ops = [Add("a", 20, 1, prefix=TEXT), Add("longest", 64, 1, per_token=True), Finish("a")]
    ops += Add("b", 23, 1, prefix=TEXT), Add("c", 23, 1, prefix=TEXT, per_token=True)
    ops += Add("gone", 30, 1), Abort("gone")
    result = pooled(engine_for(NEWEST, backend), *ops, front=front)
    assert result.findings == []
    assert (result.reached["ended: stop"], result.reached["prefix cache hit"]) == (5, 1)
    assert result.reached["add: pooled by token"] == 2


def test_anothers_vector_is_found_on_a_real_runner_too(engine_for):
    engine = engine_for(NEWEST, "cpu", "vector-of-the-first-in-batch")
    assert kinds(pooled(engine, Add("a", 5, 1), Add("b", 5, 1))) == ["differs"]


def test_what_an_engine_cannot_take_is_named(engine_for):
    engine = engine_for(NEWEST, "sim")
    with pytest.raises(Unsupported, match="since it pools"):
        pooled(engine, Add("a", 4, 1, n=2))
    with pytest.raises(Unsupported, match='runner = "pooling"'):
        result_of(engine, Add("a", 4, 1, per_token=True))


@pytest.mark.vllm
@pytest.mark.nightly
def test_a_search_that_only_pools_can_pass(tmp_path):
    flags = (f"--vllm={NEWEST}", "--backend=sim", "--model=llama", "--workers=2", "--seed=1")
    search = ("--transitions=4000", "--front=sync", "--engine=runner=pooling")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path)
    assert (status, result["verdict"]) == (0, "passed")
    assert not result["reached"].get(OF_SAMPLING[-1])
