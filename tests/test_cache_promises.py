"""Hits that vLLM owes, and the requests that a search sends to read what it doubts."""

from dataclasses import replace
from functools import partial

import pytest

from conformance.deployment import fitting
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay, start_for
from conformance.search import cache_readers, moves
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, FailCopy, Finish, Prefix, ResetPrefixCache, Step
from tests.harness import NEWEST

_SIZES = {"block_size": 16, "max_model_len": 96, "max_num_seqs": 2, "async_scheduling": False}
_SIZES |= {"enable_prefix_caching": True}
_OFFLOADING = _SIZES | {"kv_offloading_size": 2**-10}


def _served(name, prompt, shared=0):
    return Add(name, prompt, 1, prefix=Prefix("a", shared) if shared else None), Finish(name)


def _reloading(*meanwhile, settings=_OFFLOADING):
    ops = *_served("a", 40), Step(4), *meanwhile, *_served("b", 41, 40)
    return Trace(ops, settings, "nemotron-h")


@pytest.mark.parametrize(
    "trace",
    [
        _reloading(ResetPrefixCache(offloaded=True)),
        _reloading(ResetPrefixCache(), FailCopy(loads=True)),
        _reloading(
            ResetPrefixCache(),
            settings=_OFFLOADING
            | {"kv_transfer_config": {"kv_connector_extra_config": {"store_threshold": 2}}},
        ),
    ],
    ids=["the host was reset", "the load fails", "it was seen too seldom to store"],
)
def test_no_load_is_owed_of_what_the_host_may_lack(engine_for, trace):
    assert not replay(engine_for(NEWEST, "sim"), trace).result.findings


def test_a_checkpoint_that_vllm_takes_back_is_not_owed(engine_for):
    ops = Add("a", 4, 8, n=2, priority=1), Step(), Add("b", 1, 9), Add("c", 1, 1, priority=1)
    settings = {"block_size": 4, "max_model_len": 24, "max_num_seqs": 3}
    settings |= {"num_gpu_blocks_override": 6, "scheduling_policy": "priority"}
    settings |= {"long_prefill_token_threshold": 8, "enable_prefix_caching": True}
    result = replay(engine_for(NEWEST, "sim"), Trace(ops, settings, "mamba2")).result
    assert (result.findings, result.reached["preemption"]) == ([], 2)


def test_a_conversations_next_turn_is_owed_the_last_answer_by_both_rules(engine_for):
    ops = Add("a", 3, 7), Finish("a"), Add("b", 12, 1, prefix=Prefix("a", 10))
    trace = Trace(ops, {"block_size": 4, "async_scheduling": False}, "llama")
    engine = engine_for(NEWEST, "sim", "generated-blocks-are-not-cached")
    assert sorted(finding.signature.cause for finding in replay(engine, trace).result.findings) == [
        "admission: a new request",
        "admission: a prompt that begins with an earlier one",
    ]


def test_a_block_that_ends_an_attention_chunk_is_not_doubted(engine_for):
    run = _searched(engine_for(NEWEST, "sim"), Trace(_served("a", 40), _SIZES, "llama4"))
    assert not run.sightings
    assert [op.id for op in run.ops if isinstance(op, Add)] == ["a"]


def _searched(engine, trace):
    start_for(engine, trace)
    run = RemoteRun(engine)
    for op in trace.ops:
        run.queue(partial(moves.play, fitting.play, ([op],)))
    run.queue(partial(moves.play, cache_readers.close, (True,)))
    run.drain()
    return run


def test_a_spoiled_block_that_the_trace_never_reads_gets_a_reader(engine_for):
    engine = engine_for(NEWEST, "sim")
    fixture = shipped_fixtures()["resume-from-unwritten-state"]
    # Its victim gives up, and so never comes back to the chunk that did not run.
    unread = replace(fixture, ops=(*fixture.ops[:-2], Abort("low"), Abort("high")), expect=None)
    assert not replay(engine, unread).result.findings
    assert [each.cause for each in _searched(engine, unread).sightings] == [fixture.expect.cause]


def test_a_sound_cache_gets_no_reader(engine_for):
    ops = *_served("a", 70), *_served("b", 55, 35), *_served("c", 40, 35)
    run = _searched(engine_for(NEWEST, "sim"), Trace(ops, _SIZES, "nemotron-h"))
    assert [op for op in run.ops if isinstance(op, Add)] == list(ops[::2])
    assert not run.sightings


def test_an_example_that_offloads_closes_by_loading_its_prompts(engine_for):
    trace = Trace(_served("a", 40), _OFFLOADING, "nemotron-h")
    run = _searched(engine_for(NEWEST, "sim", "host-has-no-state"), trace)
    assert [signature.kind for signature in run.sightings] == ["lost-hit"]
