"""Drafts from n-grams and from MTP and EAGLE heads, of one length and of several."""

import pytest

from conformance.trace.model import PRESETS_WITH_EAGLE
from conformance.trace.ops import Add, Finish, Prefix, Step
from tests.harness import IN_PROCESS, hunt, known_on
from tests.test_requests import SETTINGS, VERSION, result_of

HEADS = [("qwen3-next", "mtp"), *((model, "eagle") for model in PRESETS_WITH_EAGLE)]


def speculating(method, drafts=1, **options):
    speculation = {"method": method, "num_speculative_tokens": drafts, **options}
    return {**SETTINGS, "speculative_config": speculation}


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@pytest.mark.parametrize(("model", "method"), HEADS)
def test_state_is_followed_with_a_head(engine_for, backend, model, method):
    ops = Add("a", 33, 6), Finish("a"), Add("b", 40, 2, prefix=Prefix("a", 36))
    engine = engine_for(VERSION, backend)
    # With a chunked prompt, Mamba-2 would meet checkpoint-overwrites-last-state.
    settings = speculating(method) | {"max_num_batched_tokens": 64}
    result = result_of(engine, *ops, model=model, settings=settings)
    assert result.findings == []
    assert "state-provenance" not in result.skipped
    assert result.reached["drafts verified"]
    assert result.reached["prefix cache hit"]


@pytest.mark.parametrize(("model", "method"), HEADS[:2])
def test_a_fault_that_takes_a_head_is_found(engine_for, model, method):
    engine = engine_for(VERSION, "sim", "chunks-unaligned-with-a-drafter")
    quarry = {"it": lambda found: found.signature.invariant == "state-provenance"}
    plan = {"known": known_on(VERSION), "shrinks": False, **IN_PROCESS}
    found = hunt(engine, model, 1, 120, quarry, **plan)["it"]
    assert found.trace.engine["speculative_config"]["method"] == method


@pytest.mark.parametrize("is_async", [False, True])
def test_drafts_are_fewer_in_a_larger_batch(engine_for, is_async):
    by_batch = {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 4, 1]]}
    settings = speculating("eagle", 3, **by_batch) | {"async_scheduling": is_async}
    ops = Add("a", 5, 30), Step(3), Add("b", 5, 4)
    result = result_of(engine_for(VERSION, "sim"), *ops, settings=settings)
    assert result.findings == []
    fewer = result.reached["drafts verified: fewer than the most"]
    assert 0 < fewer < result.reached["drafts verified"]


def test_a_real_runner_accepts_drafts(engine_for):
    settings = speculating("ngram", 2, prompt_lookup_max=2)
    ops = Add("a", 5, 14, penalties=True), Add("b", 7, 14, penalties=True)
    result = result_of(engine_for(VERSION, "cpu"), *ops, settings=settings)
    assert result.findings == []
    assert result.reached["drafts accepted"]


@pytest.mark.parametrize("change", ["", "state-keeps-rejected-drafts"])
def test_a_fault_that_spoils_a_lone_run_alike_is_found(engine_for, change):
    settings = speculating("ngram", 2, prompt_lookup_max=2) | {"enable_prefix_caching": False}
    engine, add = engine_for(VERSION, "cpu", change), Add("a", 5, 14, penalties=True)
    causes = [each.signature.cause for each in result_of(engine, add, settings=settings).findings]
    assert causes == ["speculation: not as from a prompt"] * bool(change)


@pytest.mark.parametrize("change", ["", "report 51113"])
def test_a_state_from_inside_a_block_must_not_be_cached_as_the_blocks(engine_for, change):
    settings = {"block_size": 8, "max_model_len": 64, "max_num_batched_tokens": 16}
    settings |= {"max_num_seqs": 2, "async_scheduling": False, "enable_prefix_caching": True}
    settings["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    # The first leaves the second a chunk of four tokens.
    ops = Add("a", 12, 1), Add("b", 14, 12), Finish("b"), Add("c", 22, 2, prefix=Prefix("b", 17))
    engine = engine_for(VERSION, "sim", change)
    result = result_of(engine, *ops, model="qwen3-next", settings=settings)
    found = [finding.signature.invariant for finding in result.findings]
    assert found[:1] == ["state-provenance"] * bool(change)
