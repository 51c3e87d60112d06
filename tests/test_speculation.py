"""Drafts from n-grams and from MTP and EAGLE heads, of one length and of several."""

import pytest

from conformance.trace.model import PRESETS_WITH_EAGLE
from conformance.trace.ops import Add, Finish, Prefix, Step
from tests.harness import NEWEST
from tests.test_requests import SETTINGS, result_of

# Kimi's blocks are longer than these prompts.
_WITH_EAGLE = (model for model in PRESETS_WITH_EAGLE if not model.startswith("kimi"))
HEADS = [("qwen3-next", "mtp"), *((model, "eagle") for model in _WITH_EAGLE)]


def speculating(method, drafts=1, **options):
    speculation = {"method": method, "num_speculative_tokens": drafts, **options}
    return {**SETTINGS, "speculative_config": speculation}


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@pytest.mark.parametrize(("model", "method"), HEADS)
def test_state_is_followed_with_a_head(engine_for, backend, model, method):
    ops = Add("a", 33, 6), Finish("a"), Add("b", 40, 2, prefix=Prefix("a", 36))
    engine = engine_for(NEWEST, backend)
    # With a chunked prompt, Mamba-2 would meet checkpoint-overwrites-last-state.
    settings = speculating(method) | {"max_num_batched_tokens": 64}
    result = result_of(engine, *ops, model=model, settings=settings)
    assert result.findings == []
    assert "state-provenance" not in result.skipped
    assert result.reached["drafts verified"]
    assert result.reached["prefix cache hit"]


@pytest.mark.parametrize("is_async", [False, True])
def test_drafts_are_fewer_in_a_larger_batch(engine_for, is_async):
    by_batch = {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 4, 1]]}
    settings = speculating("eagle", 3, **by_batch) | {"async_scheduling": is_async}
    ops = Add("a", 5, 30), Step(3), Add("b", 5, 4)
    result = result_of(engine_for(NEWEST, "sim"), *ops, settings=settings)
    assert result.findings == []
    fewer = result.reached["drafts verified: fewer than the most"]
    assert 0 < fewer < result.reached["drafts verified"]


def test_a_real_runner_accepts_drafts(engine_for):
    settings = speculating("ngram", 2, prompt_lookup_max=2)
    ops = Add("a", 5, 14, penalties=True), Add("b", 7, 14, penalties=True)
    result = result_of(engine_for(NEWEST, "cpu"), *ops, settings=settings)
    assert result.findings == []
    assert result.reached["drafts accepted"]
