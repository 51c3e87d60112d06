"""What vLLM and its connectors may lawfully do raises no alarm."""

from dataclasses import replace
from pathlib import Path

import pytest

from conformance.observation.facts import Embeds
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Add, FailCopy, Finish, Prefix, ResetPrefixCache, Step
from conformance.trace.read import read_trace
from tests.harness import BEFORE_NEWEST, NEWEST, nightly

_SIZES = {"block_size": 16, "max_model_len": 192, "max_num_seqs": 2, "enable_prefix_caching": True}


def kinds(engine, ops, settings, model="llama"):
    result = replay(engine, Trace(ops, _SIZES | settings, model)).result
    return [finding.signature.kind for finding in result.findings], result.reached


def test_a_request_that_the_host_has_no_room_for_may_linger(engine_for):
    settings = {"kv_offloading_size": 2**-14, "num_gpu_blocks_override": 29}
    assert kinds(engine_for(NEWEST, "sim"), (Add("a", 144, 1),), settings)[0] == []


def test_a_failed_load_preempts_its_own_request_whatever_the_priorities(engine_for):
    failing = Add("b", 20, 1, remote=16, load="at once", bad_block=0)
    connector = {"kv_connector": SCRIPTED_CONNECTOR, "kv_load_failure_policy": "recompute"}
    settings = {"scheduling_policy": "priority", "kv_transfer_config": connector}
    ops = Add("a", 1, 4, priority=1), failing, Step(3)
    found, reached = kinds(engine_for(NEWEST, "sim"), ops, settings)
    assert (found, reached["preemption"]) == ([], 1)


@pytest.mark.parametrize(("budget", "failed"), [(0, 1), (1 << 30, 0)])
def test_only_a_load_that_is_not_synchronous_is_made_to_fail(engine_for, budget, failed):
    ops = FailCopy(loads=True), Add("a", 32, 1), Finish("a"), Step(4), ResetPrefixCache()
    ops += (Add("b", 33, 1, prefix=Prefix("a", 32)),)
    transfer = {"kv_connector_extra_config": {"sync_load_budget_bytes": budget}}
    settings = {"kv_offloading_size": 2**-10, "kv_transfer_config": transfer}
    found, reached = kinds(engine_for(NEWEST, "sim"), ops, settings)
    loads = [reached.get(f"offloading: {each}", 0) for each in ("failed load", "load")]
    assert (found, loads) == ([], [failed, 1 - failed])


def test_a_name_in_a_models_layout_is_no_request(engine_for):
    settings = {"kv_transfer_config": {"kv_connector": "NixlConnector"}}
    assert kinds(engine_for(NEWEST, "sim"), (Add("k", 5, 1),), settings, "qwen3-next")[0] == []


def test_embeddings_that_are_not_sent_still_count_as_the_prompt(engine_for):
    first = Add("a", 40, 1, embeds=(Embeds(1, 0, 40),))
    again = replace(first, id="b", max_tokens=4, stop_after=3)
    ops, settings = (first, Finish("a"), again), {"enable_prompt_embeds": True}
    found, reached = kinds(engine_for(NEWEST, "sim"), ops, settings)
    assert (found, reached["prefix cache hit"]) == ([], 1)


@pytest.mark.parametrize("sends", [False, True])
def test_a_request_that_waits_at_the_edge_of_a_chunk_needs_no_block_of_it(engine_for, sends):
    """Blocks that a transfer holds leave no room for its next chunk, and nobody to preempt."""
    settings = {
        "max_model_len": 63,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 17,
        "long_prefill_token_threshold": 16,
        "num_gpu_blocks_override": 10,
        "scheduler_reserve_full_isl": False,
        "kv_transfer_config": {
            "kv_connector": SCRIPTED_CONNECTOR,
            "kv_connector_extra_config": {"promises_frees": True},
        },
    }
    ops = Add("a", 29, 5, count=2, sends=sends), Add("b", 2, 1, remote=1), Finish("b")
    assert kinds(engine_for(NEWEST, "sim"), ops, settings, "llama4")[0] == []


def with_lawful_connector(sends):
    config = {
        "kv_connector": "Lawful",
        "kv_role": "kv_both",
        "kv_connector_module_path": str(Path(__file__).with_name("cases") / "lawful_connector.py"),
        "kv_connector_extra_config": {"sends": sends},
    }
    return {"kv_transfer_config": config}


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@pytest.mark.parametrize("version", [NEWEST, nightly(BEFORE_NEWEST[0])])
def test_each_example_has_a_connector_that_was_set_up_as_vllm_does(engine_for, version, backend):
    engine = engine_for(version, backend)
    for _ in range(3):
        assert kinds(engine, (Add("a", 5, 2),), with_lawful_connector("never"))[0] == []
    assert not [note for note in engine.notes if "started anew" in note]


@pytest.mark.parametrize(("sends", "first"), [("held back", []), ("early", ["false-completion"])])
def test_a_worker_may_report_a_send_early_if_the_scheduler_hears_in_time(engine_for, sends, first):
    found, _ = kinds(engine_for(NEWEST, "sim"), (Add("a", 5, 4),), with_lawful_connector(sends))
    assert found[:1] == first


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("cases").glob("lawful/*")), ids=lambda path: path.stem
)
def test_a_lawful_trace_shows_nothing(engine_for, path):
    engine = engine_for(NEWEST, "cpu" if path.stem.endswith("-on-cpu") else "sim")
    assert replay(engine, read_trace(path)).result.findings == []
