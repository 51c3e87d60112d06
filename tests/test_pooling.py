"""Engines that pool: one vector for a prompt, or one for each of its tokens."""

import pytest

from conformance.engines import Unsupported
from conformance.findings.results import OF_SAMPLING
from conformance.trace.ops import Abort, Add, Finish, Prefix, Step
from tests.harness import command_json
from tests.test_requests import SETTINGS, VERSION, kinds, result_of

POOLING = {**SETTINGS, "runner": "pooling"}
TEXT = Prefix("text", 20)


def pooled(engine, *ops, front="sync", **settings):
    return result_of(engine, *ops, front=front, model="llama", settings=POOLING | settings)


@pytest.mark.parametrize(("backend", "front"), [("sim", "sync"), ("sim", "async"), ("cpu", "sync")])
def test_each_request_gets_its_own_vectors(engine_for, backend, front):
    ops = [Add("a", 20, 1, prefix=TEXT), Add("longest", 64, 1, per_token=True), Finish("a")]
    ops += Add("b", 23, 1, prefix=TEXT), Add("c", 23, 1, prefix=TEXT, per_token=True)
    ops += Add("gone", 30, 1), Abort("gone")
    result = pooled(engine_for(VERSION, backend), *ops, front=front)
    assert result.findings == []
    assert (result.reached["ended: stop"], result.reached["prefix cache hit"]) == (5, 1)
    assert result.reached["add: pooled by token"] == 2


def test_a_hit_that_costs_vectors_is_found(engine_for):
    ops = Add("a", 20, 1, prefix=TEXT), Finish("a"), Add("b", 20, 1, prefix=TEXT, per_token=True)
    (found,) = pooled(engine_for(VERSION, "sim", "token-vectors-read-the-cache"), *ops).findings
    assert found.signature.cause == "pooling: too few vectors"


@pytest.mark.parametrize(("backend", "kind"), [("sim", "wrong-vectors"), ("cpu", "differs")])
def test_anothers_vector_is_found(engine_for, backend, kind):
    engine = engine_for(VERSION, backend, "vector-of-the-first-in-batch")
    assert kinds(pooled(engine, Add("a", 5, 1), Add("b", 5, 1))) == [kind]


@pytest.mark.parametrize("change", ["", "report 55192"])
def test_a_preempted_request_gives_each_vector_once(engine_for, change):
    ops = Add("a", 60, 1), Add("b", 60, 1, per_token=True), Step(3)
    tight = {"num_gpu_blocks_override": 10, "long_prefill_token_threshold": 8}
    result = pooled(
        engine_for(VERSION, "cpu", change), *ops, **tight, scheduler_reserve_full_isl=False
    )
    assert result.reached["preemption"]
    causes = [finding.signature.cause for finding in result.findings]
    assert causes[:1] == ["pooling: too many vectors"] * bool(change)


def test_what_an_engine_cannot_take_is_named(engine_for):
    engine = engine_for(VERSION, "sim")
    with pytest.raises(Unsupported, match="since it pools"):
        pooled(engine, Add("a", 4, 1, n=2))
    with pytest.raises(Unsupported, match='runner = "pooling"'):
        result_of(engine, Add("a", 4, 1, per_token=True))


@pytest.mark.vllm
def test_a_search_that_only_pools_can_pass(tmp_path):
    flags = (f"--vllm={VERSION}", "--backend=sim", "--model=llama", "--workers=2", "--seed=1")
    search = ("--transitions=4000", "--front=sync", "--engine=runner=pooling")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path)
    assert (status, result["verdict"]) == (0, "passed")
    assert not result["reached"].get(OF_SAMPLING[-1])
