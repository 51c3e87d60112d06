"""vLLM's offloading to host memory: what the checks see of it, and what they refuse."""

from dataclasses import replace
from pathlib import Path

import pytest

from conformance.check.transfers.base import Transfers
from conformance.errors import SettingsRefused, Unsupported
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    FailCopy,
    Finish,
    Prefix,
    ResetPrefixCache,
    Step,
)
from conformance.trace.read import read_trace
from conformance.triage.shrink import shrink
from tests.harness import BEFORE_NEWEST, NEWEST, nightly

MODEL = "nemotron-h"
OFFLOADS = {"enable_prefix_caching": True, "kv_offloading_size": 0.00025}
SETTINGS = {
    **OFFLOADS,
    "block_size": 4,
    "max_model_len": 18,
    "max_num_seqs": 1,
    "async_scheduling": False,
    "num_gpu_blocks_override": 12,
}


def like_a(name):
    return Add(name, 14, 1, prefix=Prefix("a", 13))


# "b" takes blocks that are still being stored for "a". One load is given up, and one is used.
CROWDED = Trace(
    (
        *(Add("a", 13, 1), Add("b", 15, 1), Step(7)),
        *(like_a("c"), Step(), Abort("c"), Step(4), like_a("d"), Finish("d")),
    ),
    SETTINGS,
    MODEL,
)
ROOMY = Trace(
    (Add("a", 13, 1), Step(6), ResetPrefixCache(), like_a("b"), Finish("b")), SETTINGS, MODEL
)


@pytest.mark.parametrize("front", ["sync", "async"])
def test_without_a_fault_the_same_trace_is_clean(engine_for, front):
    result = replay(engine_for(NEWEST, "sim"), replace(CROWDED, front=front)).result
    assert result.findings == []
    assert (result.reached["offloading: load"], result.reached["abort: loading"]) == (2, 1)


@pytest.mark.parametrize("per_chunk", [1, 2, 3])
@pytest.mark.parametrize("version", [NEWEST, *map(nightly, BEFORE_NEWEST)])
def test_a_loaded_prefix_gives_the_output_of_a_computed_one(engine_for, version, per_chunk):
    transfer = {"kv_connector_extra_config": {"blocks_per_chunk": per_chunk}}
    ops = ROOMY.ops if per_chunk != 2 else (Add("a", 9, 1), *ROOMY.ops[1:])
    trace = Trace(ops, {**SETTINGS, "kv_transfer_config": transfer}, MODEL)
    result = replay(engine_for(version, "cpu"), trace).result
    assert result.findings == []
    assert (result.reached["offloading: load"], result.reached["outputs compared"]) == (1, 3)


def test_a_reset_of_what_is_offloaded_leaves_nothing_to_load(engine_for):
    ops = (*ROOMY.ops[:2], ResetPrefixCache(offloaded=True), *ROOMY.ops[3:])
    result = replay(engine_for(NEWEST, "sim"), replace(ROOMY, ops=ops)).result
    assert (result.findings, result.reached.get("offloading: load")) == ([], None)


def test_a_sessions_own_fault_is_not_put_down_to_a_block_that_was_once_loaded(engine_for):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    settings = {**SETTINGS, "speculative_config": ngram, "num_gpu_blocks_override": 16}
    session = (Add("m", 4, 3, resumable=True), Finish("m"), Append("m", 1), Step(2))
    trace = Trace((*ROOMY.ops, *session), settings, MODEL)
    result = replay(engine_for(NEWEST, "sim"), trace).result
    assert result.reached["offloading: load"]
    assert [finding.signature.cause.partition(":")[0] for finding in result.findings] == [
        "append after speculation"
    ]


def test_shrinking_drops_offloading_with_its_options(engine_for):
    engine = engine_for(NEWEST, "sim", "abort-not-reported")
    options = {"kv_transfer_config": {"kv_connector_extra_config": {"store_threshold": 2}}}
    trace = Trace((Add("a", 1, 4), Step(), Abort("a")), SETTINGS | options, MODEL)
    finding = replay(engine, trace).result.findings[0]
    shrink(engine, finding, {}, 300)
    assert not [name for name in finding.trace.engine if name.startswith("kv_")]


@pytest.mark.parametrize(
    ("more", "says"),
    [
        ({"kv_transfer_config": "text"}, "must be a table"),
        ({"kv_offloading_backend": "lmcache"}, "lmcache"),
    ],
)
def test_what_the_probes_cannot_follow_is_refused_by_name(engine_for, more, says):
    with pytest.raises(Unsupported, match=says):
        replay(engine_for(NEWEST, "sim"), replace(ROOMY, engine=SETTINGS | more))


def test_an_engine_that_was_refused_half_way_leaves_no_connector_behind(engine_for):
    engine = engine_for(NEWEST, "sim")
    chunks_of_two = {"kv_connector_extra_config": {"blocks_per_chunk": 2}}
    refused = {
        **SETTINGS,
        "kv_offloading_size": 2**-14,
        "kv_transfer_config": chunks_of_two,
        "prefix_cache_retention_interval": 4,
    }
    with pytest.raises(SettingsRefused, match="tokens_per_chunk"):
        replay(engine, Trace((), refused, "gemma3"))
    result = replay(engine, CROWDED).result
    assert (result.findings, result.reached["offloading: load"]) == ([], 2)


def test_others_may_wait_for_a_session_that_awaits_input_while_loads_go_on(engine_for):
    trace = read_trace(Path(__file__).with_name("cases") / "session-awaits-input-during-loads.toml")
    result = replay(engine_for(NEWEST, "sim"), trace).result
    assert (result.findings, result.transitions > Transfers.patience) == ([], True)


def failing(loads, policy, **settings):
    config = {"kv_transfer_config": {"kv_load_failure_policy": policy}}
    return Trace((FailCopy(loads), *ROOMY.ops), SETTINGS | config | settings, MODEL)


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@pytest.mark.parametrize(
    ("loads", "policy"), [(False, "fail"), (True, "fail"), (True, "recompute")]
)
def test_a_copy_that_fails_spoils_nothing(engine_for, backend, loads, policy):
    result = replay(engine_for(NEWEST, backend), failing(loads, policy)).result
    assert result.findings == []
    assert result.reached[f"offloading: failed {'load' if loads else 'store'}"] == 1
    assert result.reached.get("ended: error", 0) == (loads and policy == "fail")


def test_a_load_may_fail_on_several_workers_behind_the_async_front(engine_for):
    trace = replace(failing(True, "fail", tensor_parallel_size=2), front="async")
    engine = engine_for(NEWEST, "sim")
    for _ in range(2):
        result = replay(engine, trace).result
        assert (result.findings, result.reached["ended: error"]) == ([], 1)
