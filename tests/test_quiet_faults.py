"""Faults that leave every count right: a limit that is passed, or work that is left out."""

import pytest

from conformance.run.replay import replay
from conformance.trace.model import SCRIPTED_CONNECTOR, Trace
from conformance.trace.ops import DELTA, STEP, Abort, Add, Finish, Step
from tests.faults.catalog import HEEDLESS_FAULTS, QUIET_FAULTS

VERSION = "0.35.0"
_SIZES = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 2, "async_scheduling": False}
_LOADS = {"kv_transfer_config": {"kv_connector": SCRIPTED_CONNECTOR}}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


def _trace(*ops, model="llama", **settings):
    return Trace(ops, _SIZES | settings, model)


_WITHIN = {
    "the token budget": _trace(
        Add("a", 12, 1), max_num_batched_tokens=16, max_num_scheduled_tokens=8
    ),
    "long_prefill_token_threshold": _trace(Add("a", 9, 1, count=2), long_prefill_token_threshold=4),
    "max_num_active_seqs": _trace(Add("a", 3, 1, count=2), max_num_active_seqs=1),
    "watermark": _trace(Add("a", 16, 1, count=2), watermark=0.3, num_gpu_blocks_override=10),
    "scheduler_reserve_full_isl": _trace(
        Add("a", 7, 3),
        STEP,
        Add("b", 30, 1),
        max_num_batched_tokens=8,
        num_gpu_blocks_override=9,
    ),
    "max_async_kv_loads_per_step": _trace(
        Add("a", 9, 1, remote=8), Add("b", 9, 1, remote=8), max_async_kv_loads_per_step=1, **_LOADS
    ),
    "max_num_inflight_kv_loads": _trace(
        Add("a", 9, 1, remote=8),
        STEP,
        Abort("a"),
        Add("b", 9, 1, remote=8),
        STEP,
        max_num_inflight_kv_loads=1,
        **_LOADS,
    ),
}


@pytest.mark.parametrize("setting", HEEDLESS_FAULTS)
@pytest.mark.parametrize("is_planted", [False, True])
def test_a_limit_that_is_passed_is_a_warning(engine_for, setting, is_planted):
    engine = engine_for(VERSION, "sim", setting * is_planted)
    found = replay(engine, _WITHIN[setting]).result.findings
    said = [(*each.signature, each.violation.severity) for each in found]
    assert said == [("fair-scheduling", "over-limit", setting, "warning")] * is_planted


_SHOWN = {
    "step-past-the-end": ("needless-step", _trace(Add("a", 3, 3), async_scheduling=True)),
    "drafts-are-dropped": (
        "lost-drafts",
        _trace(Add("a", 3, 12), async_scheduling=True, speculative_config=_NGRAM),
    ),
    "drafter-is-skipped": (
        "lost-drafts",
        _trace(Add("a", 3, 2), speculative_config={"method": "eagle", "num_speculative_tokens": 1}),
    ),
    "deltas-come-early": ("early-output", _trace(Add("a", 3, 9, outputs=DELTA), stream_interval=3)),
    "tokens-past-a-stop-string": (
        "wrong-ending",
        _trace(
            *(
                Add(f"a{at}", 3, 9, stop_after=at, stop_on="string", outputs=DELTA)
                for at in (2, 3, 4, 5)
            ),
            skip_tokenizer_init=False,
            speculative_config=_NGRAM,
        ),
    ),
    # The second takes the blocks of the first, in another order.
    "block-is-not-zeroed": (
        "not-zeroed",
        _trace(
            Add("a", 3, 1, count=2),
            Step(3),
            Add("b", 3, 24),
            Finish("b"),
            model="nemotron-h",
            enable_prefix_caching=False,
            num_gpu_blocks_override=11,
        ),
    ),
    "adapter-is-not-applied": ("missing", _trace(Add("a", 3, 1, adapter=1), enable_lora=True)),
}


@pytest.mark.parametrize("name", QUIET_FAULTS)
@pytest.mark.parametrize("is_planted", [False, True])
def test_each_quiet_fault_is_named(engine_for, name, is_planted):
    fault, (kind, trace) = QUIET_FAULTS[name], _SHOWN[name]
    engine = engine_for(VERSION, "cpu" if fault.needs_runner else "sim", name * is_planted)
    found = replay(engine, trace).result.findings
    assert [each.signature[:2] for each in found] == [(fault.invariant, kind)] * is_planted
