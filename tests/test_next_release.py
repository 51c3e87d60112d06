"""vLLM 0.36.0, which is tried and not yet supported: what it changed raises no false alarm."""

from dataclasses import replace
from pathlib import Path

import pytest

from conformance.run.replay import replay
from conformance.search.search import Plan
from conformance.trace.model import SCRIPTED_CONNECTOR, Trace
from conformance.trace.ops import Add, Embeds, FailCopy, Finish, Prefix, ResetPrefixCache, Step
from conformance.trace.read import read_trace
from tests.harness import IN_PROCESS, Counted, known_on

VERSION = "0.36.0"
_SIZES = {"block_size": 16, "max_model_len": 192, "max_num_seqs": 2, "enable_prefix_caching": True}


def kinds(engine, ops, settings, model="llama"):
    result = replay(engine, Trace(ops, _SIZES | settings, model)).result
    return [finding.signature.kind for finding in result.findings], result.reached


@pytest.mark.parametrize("change", ["", "checkpoint-is-ordered-a-token-early"])
def test_a_checkpoint_is_where_the_scheduler_orders_it(engine_for, change):
    ops = Add("a", 40, 1), Finish("a"), Add("b", 41, 1, prefix=Prefix("a", 40)), Finish("b")
    found, reached = kinds(engine_for(VERSION, "sim", change), ops, {}, "nemotron-h")
    assert reached["prefix cache hit"] == 1
    assert found == ["unwritten"] * bool(change)


@pytest.mark.parametrize("change", ["", "model-does-not-wait-for-stores"])
def test_the_model_waits_for_a_store_of_a_block_that_it_reuses(engine_for, change):
    trace = read_trace(Path(__file__).with_name("cases") / "block-is-reused-under-its-store.toml")
    found, _ = kinds(engine_for(VERSION, "sim", change), trace.ops, trace.engine)
    assert set(found) == ({"unwritten"} if change else set())


def test_a_request_that_the_host_has_no_room_for_may_linger(engine_for):
    settings = {"kv_offloading_size": 2**-14, "num_gpu_blocks_override": 29}
    assert kinds(engine_for(VERSION, "sim"), (Add("a", 144, 1),), settings)[0] == []


def test_a_failed_load_preempts_its_own_request_whatever_the_priorities(engine_for):
    failing = Add("b", 20, 1, remote=16, load="at once", bad_block=0)
    connector = {"kv_connector": SCRIPTED_CONNECTOR, "kv_load_failure_policy": "recompute"}
    settings = {"scheduling_policy": "priority", "kv_transfer_config": connector}
    ops = Add("a", 1, 4, priority=1), failing, Step(3)
    found, reached = kinds(engine_for(VERSION, "sim"), ops, settings)
    assert (found, reached["preemption"]) == ([], 1)


@pytest.mark.parametrize(("budget", "failed"), [(0, 1), (1 << 30, 0)])
def test_only_a_load_that_is_not_synchronous_is_made_to_fail(engine_for, budget, failed):
    ops = FailCopy(loads=True), Add("a", 32, 1), Finish("a"), Step(4), ResetPrefixCache()
    ops += (Add("b", 33, 1, prefix=Prefix("a", 32)),)
    transfer = {"kv_connector_extra_config": {"sync_load_budget_bytes": budget}}
    settings = {"kv_offloading_size": 2**-10, "kv_transfer_config": transfer}
    found, reached = kinds(engine_for(VERSION, "sim"), ops, settings)
    loads = [reached.get(f"offloading: {each}", 0) for each in ("failed load", "load")]
    assert (found, loads) == ([], [failed, 1 - failed])


def test_a_name_in_a_models_layout_is_no_request(engine_for):
    settings = {"kv_transfer_config": {"kv_connector": "NixlConnector"}}
    assert kinds(engine_for(VERSION, "sim"), (Add("k", 5, 1),), settings, "qwen3-next")[0] == []


def test_embeddings_that_are_not_sent_still_count_as_the_prompt(engine_for):
    first = Add("a", 40, 1, embeds=(Embeds(1, 0, 40),))
    again = replace(first, id="b", max_tokens=4, stop_after=3)
    ops, settings = (first, Finish("a"), again), {"enable_prompt_embeds": True}
    found, reached = kinds(engine_for(VERSION, "sim"), ops, settings)
    assert (found, reached["prefix cache hit"]) == ([], 1)


def test_a_search_finds_nothing_new_and_gives_up_a_setting_that_is_refused(engine_for):
    plan = Plan("nemotron-h", 3600, 1, known=known_on(VERSION), shrink_seconds=1, **IN_PROCESS)
    result = Counted(engine_for(VERSION, "sim"), plan, 60).run()
    assert [finding.signature for finding in result.findings if finding.is_new] == []
    assert any("not searched with prefix_cache_retention_interval" in n for n in result.notes)
