"""A prefill and a decode engine, with vLLM's NIXL connectors."""

from dataclasses import replace
from pathlib import Path

import pytest

from conformance.errors import BadInput, Unsupported
from conformance.report.rows import burst_label, bursts
from conformance.run.replay import replay
from conformance.trace.model import NIXL, NIXL_PUSH, Trace
from conformance.trace.ops import (
    Abort,
    AbortPrefill,
    Add,
    DelayMessages,
    DeliverMessages,
    Finish,
    HandOver,
    Prefix,
    Step,
    StepPrefill,
    Transfer,
    Wait,
)
from conformance.trace.read import read_op, read_trace
from conformance.trace.write import dumps
from tests.harness import NEWEST

SIZES = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 2, "enable_prefix_caching": True}


def paired(ops, connector=NIXL, model="llama", policy="recompute"):
    config = {"kv_connector": connector, "kv_load_failure_policy": policy}
    return Trace(ops, SIZES | {"num_gpu_blocks_override": 24, "kv_transfer_config": config}, model)


def prefilled(name, prompt=10, **more):
    return Add(name, prompt, 3, prefill=True, **more)


CALM = prefilled("a"), Finish("a"), prefilled("b", 15, prefix=Prefix("a", 9)), Finish("b")
EVERY_MISHAP = (
    *CALM,
    *(prefilled("one token", 1), Finish("one token")),
    *(prefilled("queued"), HandOver("queued"), Wait(40), Finish("queued")),
    *(prefilled("failed"), HandOver("failed"), Step(3), Transfer("failed", fails=True), Step(9)),
    *(prefilled("aborted"), AbortPrefill("aborted"), HandOver("aborted")),
    *(prefilled("gone"), HandOver("gone"), Step(), Abort("gone"), Transfer("gone")),
    *(prefilled("late"), StepPrefill(3), Wait(40)),
    *(op for name in "wxyz" for op in (prefilled(name, 30), Finish(name))),
    Finish("late"),
    *(prefilled("lost"), DelayMessages(), Finish("lost"), prefilled("unheard")),
    *(HandOver("unheard"), Step(2), DelayMessages(), Transfer("unheard"), DeliverMessages(True)),
)


@pytest.mark.parametrize("connector", [NIXL, NIXL_PUSH])
@pytest.mark.parametrize("model", ["llama", "nemotron-h"])
def test_what_is_handed_over_gives_the_answers_of_one_engine(engine_for, model, connector):
    result = replay(engine_for(NEWEST, "cpu"), paired(CALM, connector, model)).result
    assert result.findings == []
    assert result.reached["pair: copy ends"] == result.reached["connector: later load"] == 2
    assert result.reached["outputs compared"] >= 2


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_both_pools_end_empty_whatever_goes_wrong(engine_for, policy):
    done = replay(engine_for(NEWEST, "sim"), paired(EVERY_MISHAP, policy=policy), every_row=True)
    assert done.result.findings == []
    reached = done.result.reached
    assert reached["connector: failed load"] == reached["pair: blocks given up with no copy"] == 2
    assert reached.get("ended: error") == (2 if policy == "fail" else None)
    assert reached["pair: abort on the prefill engine"] == reached["pair: messages lost"] == 1
    blocks = {name: held for name, held, _ in done.timeline[-1].pools if "cache" in name}
    assert blocks == {"cache blocks": 0, "prefill cache blocks": 0}


def test_the_timeline_says_which_engine_did_what(engine_for):
    ops = prefilled("a"), StepPrefill(), HandOver("a"), Step(), Wait(1)
    trace = paired(ops)
    trace.engine["async_scheduling"] = False
    rows = replay(engine_for(NEWEST, "sim"), trace).timeline
    assert [burst_label(rows, burst) for burst in bursts(rows)][:4] == [
        "add a (10 tokens, max 1, to the prefill engine)",
        "step_prefill",
        "hand_over a",
        "step (nothing scheduled)",
    ]
    assert {lane.label for lane in rows[3].lanes} == {"a", "a/prefill"}


def test_its_operations_are_stored_and_read(tmp_path):
    (path := tmp_path / "pair.toml").write_text(dumps(trace := paired(EVERY_MISHAP)))
    assert read_trace(path) == trace
    with pytest.raises(BadInput, match="prefill = true cannot have n above 1"):
        read_op({"op": "add", "id": "a", "prompt": 1, "max_tokens": 1, "n": 2, "prefill": True})


def test_what_a_pair_lacks_and_what_lacks_a_pair_is_refused_by_name(engine_for):
    engine = engine_for(NEWEST, "sim")
    with pytest.raises(Unsupported, match="sync front"):
        replay(engine, replace(paired(CALM), front="async"))
    for op in (prefilled("a"), Wait(1)):
        with pytest.raises(Unsupported, match="NixlConnector"):
            replay(engine, Trace((op,), SIZES, "llama"))


def test_drafts_that_only_pad_a_prefill_do_not_move_its_state(engine_for):
    trace = read_trace(Path(__file__).with_name("cases") / "padded-prefill-is-handed-over.toml")
    result = replay(engine_for(NEWEST, "sim"), trace).result
    assert (result.findings, result.reached["prefix cache hit"] > 0) == ([], True)


def test_two_engines_that_idle_past_every_time_out_are_not_deadlocked(engine_for):
    trace = paired((*CALM, Wait(200)))
    done = replay(engine_for(NEWEST, "sim"), trace, every_row=True)
    assert done.result.findings == []
    assert done.timeline[-1].in_drain
