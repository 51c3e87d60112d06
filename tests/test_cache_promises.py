"""Hits that vLLM owes, and the requests that a search sends to read what it doubts."""

from dataclasses import replace
from functools import partial

import pytest

from conformance.run.remote import RemoteRun
from conformance.run.replay import replay, start_for
from conformance.search import fitting, moves, witnesses
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, FailCopy, Finish, Prefix, ResetPrefixCache, Step
from tests.faults.catalog import FORGETFUL_FAULTS

VERSION = "0.35.0"
_SIZES = {"block_size": 16, "max_model_len": 96, "max_num_seqs": 2, "async_scheduling": False}
_SIZES |= {"enable_prefix_caching": True}
_OFFLOADING = _SIZES | {"kv_offloading_size": 2**-10}


def _served(name, prompt, shared=0):
    return Add(name, prompt, 1, prefix=Prefix("a", shared) if shared else None), Finish(name)


def _reloading(*meanwhile, settings=_OFFLOADING):
    ops = *_served("a", 40), Step(4), *meanwhile, *_served("b", 41, 40)
    return Trace(ops, settings, "nemotron-h")


_OWED = {
    "parting-is-not-kept": Trace(
        (*_served("a", 70), *_served("b", 55, 35), *_served("c", 40, 35)), _SIZES, "nemotron-h"
    ),
    "state-is-kept-too-seldom": Trace(
        (*_served("a", 70), *_served("b", 40, 35)),
        _SIZES | {"prefix_cache_retention_interval": 32, "max_num_batched_tokens": 16},
        "nemotron-h",
    ),
    "host-has-no-state": _reloading(ResetPrefixCache()),
    "host-has-no-tail": Trace(
        (*_served("a", 43), Step(4), ResetPrefixCache(), *_served("b", 44, 43)),
        _OFFLOADING | {"prefix_match_unit": 8},
        "nemotron-h",
    ),
    "answer-is-not-kept": Trace(
        (Add("a", 28, 7), Finish("a"), *_served("b", 36, 35)), _SIZES, "nemotron-h"
    ),
    "head-costs-a-block": Trace(
        (*_served("a", 40), *_served("b", 41, 40)),
        _SIZES | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
        "qwen3-next",
    ),
}


@pytest.mark.parametrize("name", FORGETFUL_FAULTS)
@pytest.mark.parametrize("is_planted", [False, True])
def test_a_hit_that_is_owed_and_lost_is_a_warning(engine_for, name, is_planted):
    found = replay(engine_for(VERSION, "sim", name * is_planted), _OWED[name]).result.findings
    said = [(each.signature.kind, each.violation.severity) for each in found]
    assert said == [("lost-hit", "warning")] * is_planted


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
    assert not replay(engine_for(VERSION, "sim"), trace).result.findings


def test_a_checkpoint_that_vllm_takes_back_is_not_owed(engine_for):
    ops = Add("a", 4, 8, n=2, priority=1), Step(), Add("b", 1, 9), Add("c", 1, 1, priority=1)
    settings = {"block_size": 4, "max_model_len": 24, "max_num_seqs": 3}
    settings |= {"num_gpu_blocks_override": 6, "scheduling_policy": "priority"}
    settings |= {"long_prefill_token_threshold": 8, "enable_prefix_caching": True}
    result = replay(engine_for(VERSION, "sim"), Trace(ops, settings, "mamba2")).result
    assert (result.findings, result.reached["preemption"]) == ([], 2)


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_request_that_skips_the_cache_has_no_hit_and_is_owed_none(engine_for, is_planted):
    skipping, finish = _served("b", 41, 40)
    ops = *_served("a", 40), replace(skipping, skips_cache=True), finish
    engine = engine_for(VERSION, "sim", "cache-is-never-skipped" * is_planted)
    found = replay(engine, Trace(ops, _SIZES, "nemotron-h")).result.findings
    assert [each.signature.kind for each in found] == ["unwanted-hit"] * is_planted


def test_a_block_that_ends_an_attention_chunk_is_not_doubted(engine_for):
    run = _searched(engine_for(VERSION, "sim"), Trace(_served("a", 40), _SIZES, "llama4"))
    assert not run.sightings
    assert [op.id for op in run.ops if isinstance(op, Add)] == ["a"]


def _searched(engine, trace):
    start_for(engine, trace)
    run = RemoteRun(engine)
    for op in trace.ops:
        run.queue(partial(moves.play, fitting.play, ([op],)))
    run.queue(partial(moves.play, witnesses.close, (True,)))
    run.drain()
    return run


def test_a_spoiled_block_that_the_trace_never_reads_gets_a_reader(engine_for):
    engine = engine_for(VERSION, "sim")
    fixture = shipped_fixtures()["resume-from-unwritten-state"]
    # Its victim gives up, and so never comes back to the chunk that did not run.
    unread = replace(fixture, ops=(*fixture.ops[:-2], Abort("low"), Abort("high")), expect=None)
    assert not replay(engine, unread).result.findings
    assert [each.cause for each in _searched(engine, unread).sightings] == [fixture.expect.cause]


def test_a_sound_cache_gets_no_reader(engine_for):
    run = _searched(engine_for(VERSION, "sim"), trace := _OWED["parting-is-not-kept"])
    assert [op for op in run.ops if isinstance(op, Add)] == list(trace.ops[::2])
    assert not run.sightings


def test_an_example_that_offloads_closes_by_loading_its_prompts(engine_for):
    trace = Trace(_served("a", 40), _OFFLOADING, "nemotron-h")
    run = _searched(engine_for(VERSION, "sim", "host-has-no-state"), trace)
    assert [signature.kind for signature in run.sightings] == ["lost-hit"]
