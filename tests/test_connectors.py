"""The scheduler against the scripted connector, and connectors that we have no code for."""

from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import pytest

from conformance.errors import EngineError, Unsupported
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import (
    AT_ONCE,
    Abort,
    Add,
    Append,
    Finish,
    Prefix,
    ResetPrefixCache,
    Step,
    Transfer,
)
from conformance.trace.read import read_trace
from tests.faults.reported import SIMPLE_OFFLOADER
from tests.harness import NEWEST

SIZES = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 4, "enable_prefix_caching": True}


def scripted(policy="recompute"):
    config = {"kv_connector": "ScriptedConnector", "kv_load_failure_policy": policy}
    return {"kv_transfer_config": config}


EVERY_CHOICE = (
    *(Add("a", 9, 2, remote=8, sends=True), Add("b", 9, 2, remote=4, load=AT_ONCE), Step(2)),
    *(Add("c", 9, 2, remote=8, unsure=2), Add("d", 9, 2, remote=8), Step(4), Abort("d")),
    *(Transfer("c", fails=True), Step(2), Transfer("a"), Finish("a"), Step(3)),
)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize(
    ("backend", "front", "model"),
    [("sim", "sync", "llama"), ("sim", "async", "nemotron-h"), ("cpu", "sync", "nemotron-h")],
)
def test_every_lawful_choice_is_clean(engine_for, backend, front, model, policy):
    trace = Trace(EVERY_CHOICE, SIZES | scripted(policy), model, front)
    result = replay(engine_for(NEWEST, backend), trace).result
    assert result.findings == []
    for what in ("later load", "load at once", "send", "lookup not yet known", "failed load"):
        assert result.reached[f"connector: {what}"]
    assert result.reached["abort: loading"] == 1
    assert result.reached.get("ended: error") == (1 if policy == "fail" else None)
    assert "output-isolation" in result.skipped


def test_a_load_is_over_once_every_rank_has_ended_it(engine_for):
    ops = Add("a", 9, 1, remote=8), Step(), Transfer("a", 1), Step(9), Transfer("a", 0), Step(4)
    trace = Trace(ops, SIZES | scripted() | {"tensor_parallel_size": 2}, "llama")
    done = replay(engine := engine_for(NEWEST, "sim"), trace, every_row=True)
    assert done.result.findings == []
    assert [row.live for row in done.timeline if not row.in_drain][11::5] == [("a",), ()]
    with pytest.raises(Unsupported, match="rank 2"):
        replay(engine, replace(trace, ops=(Transfer("a", 2),)))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_fails_on_every_rank_is_a_finding(engine_for, is_async):
    """With a connector each rank replies, and vLLM stops reading at the first failure."""
    session = Add("c", 1, 3, resumable=True), Append("c", 1)
    ops = Add("b", 6, 1, remote=4), *session, Step(2), Transfer("b"), Step(8)
    settings = {"max_num_seqs": 1, "tensor_parallel_size": 2, "async_scheduling": is_async}
    trace = Trace(ops, SIZES | scripted() | settings, "llama")
    (found,) = replay(engine_for(NEWEST, "sim"), trace).result.findings
    assert "more requests than the worker has rows" in found.violation.message


def test_its_fields_are_refused_by_name_without_it(engine_for):
    with pytest.raises(Unsupported, match="ScriptedConnector"):
        replay(engine_for(NEWEST, "sim"), Trace((Add("a", 9, 1, remote=8),), SIZES, "llama"))


_SHARED_PREFIX = Add("a", 14, 2), Finish("a"), Add("b", 14, 2, prefix=Prefix("a", 13))


def test_several_connectors_of_vllms_own_are_observed_as_one(engine_for):
    offloading = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    offloading["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 20}
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"connectors": [offloading]}
    crowd = (Add("x", 31, 1), Finish("x"), Step(4))
    ops = *_SHARED_PREFIX[:2], Step(4), *crowd, _SHARED_PREFIX[2]
    settings = SIZES | {"kv_transfer_config": config, "num_gpu_blocks_override": 9}
    result = replay(engine_for(NEWEST, "cpu"), Trace(ops, settings, "llama")).result
    assert result.findings == []
    assert (result.reached["connector: later load"], result.reached["outputs compared"]) == (1, 4)


def test_the_simple_offloader_may_hold_blocks_of_its_own(engine_for):
    ops = *_SHARED_PREFIX[:2], Step(6), ResetPrefixCache(), _SHARED_PREFIX[2]
    trace = Trace(ops, SIZES | {"kv_transfer_config": SIMPLE_OFFLOADER}, "llama")
    result = replay(engine_for(NEWEST, "cpu"), trace).result
    assert (result.findings, result.reached["connector: later load"]) == ([], 1)


def test_a_connector_that_cannot_be_imported_is_an_error_that_says_so(engine_for):
    config = {"kv_connector": "Mine", "kv_role": "kv_both", "kv_connector_module_path": "nowhere"}
    with pytest.raises(EngineError, match="No module named 'nowhere'"):
        replay(engine_for(NEWEST, "sim"), Trace((), {"kv_transfer_config": config}, "llama"))


_OWN = """
    from vllm.distributed.kv_transfer.kv_connector.v1.base import *

    class Mine(KVConnectorBase_V1):
        def __init__(self, config, role, kv_cache_config):
            super().__init__(config, role, kv_cache_config)
            self.fault = config.kv_transfer_config.get_from_extra_config("fault", "")
            self.lookups, self.pinned = {}, []

        def get_num_new_matched_tokens(self, request, had):
            self.lookups[request.request_id] = had
            return 0, False

        def update_state_after_alloc(self, request, blocks, tokens):
            self._kv_cache_manager.block_pool.touch(blocks.blocks[0])
            self.pinned += blocks.blocks[0]

        def request_finished(self, request, blocks):
            if self.fault != "keeps lookups":
                del self.lookups[request.request_id]
            if self.fault != "keeps blocks":
                self._kv_cache_manager.block_pool.free_blocks(self.pinned)
                self.pinned = []
            assert self.fault != "raises"
            return False, None

        def build_connector_meta(self, output):
            return KVConnectorMetadata()

        start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None
"""


@pytest.mark.parametrize(
    ("fault", "due"),
    [
        ("", []),
        ("keeps blocks", [("connector-contract", "a block that it took is never given back")]),
        ("keeps lookups", [("request-records", "in Mine.lookups")]),
        ("raises", [("connector-contract", "request_finished: AssertionError")]),
    ],
)
def test_a_users_own_connector_is_observed_with_no_code_for_it(engine_for, tmp_path, fault, due):
    (tmp_path / "mine.py").write_text(dedent(_OWN))
    path = str(tmp_path / "mine.py")
    config = {"kv_connector": "Mine", "kv_role": "kv_both", "kv_connector_module_path": path}
    config["kv_connector_extra_config"] = {"fault": fault}
    settings = SIZES | {"kv_transfer_config": config, "async_scheduling": False}
    done = replay(engine_for(NEWEST, "sim"), Trace(_SHARED_PREFIX, settings, "llama"))
    assert [(f.signature.invariant, f.signature.cause) for f in done.result.findings] == due


def test_a_second_failed_load_does_not_hide_the_first_from_the_steps_in_flight(engine_for):
    trace = read_trace(Path(__file__).with_name("cases") / "two-loads-fail-in-flight.toml")
    assert replay(engine_for(NEWEST, "sim"), trace).result.findings == []


def test_blocks_that_are_borrowed_in_turn_are_not_kept_whatever_the_last_operation(engine_for):
    trace = read_trace(Path(__file__).with_name("cases") / "copies-go-on-beside-a-session.toml")
    findings = replay(engine_for(NEWEST, "sim"), trace).result.findings
    assert [finding.signature.kind for finding in findings] == ["livelock"]
