"""vLLM over the stand-ins computes what transformers does, however the work is scheduled."""

import asyncio
import json

import pytest
import v0_engine as v0
from v0_engine import JAMBA, PRESETS, TOLERANCE, needs_module, needs_setting, vllm

PROMPTS = v0.prompts_of(1, 2, 9, 9, 17, 30)
TINY_POOL = {"block_size": 4, "num_gpu_blocks_override": 16}
CHUNKED = {"enable_chunked_prefill": True, "max_num_batched_tokens": 11, "max_num_seqs": 8}

multi_step = needs_setting("num_scheduler_steps")
async_output = needs_setting("disable_async_output_proc")
# Before the shared mixer, a Mamba layer could not resume a prompt.
chunked_prefill = needs_module("layers.mamba.mamba_mixer")

MAMBA = pytest.param(PRESETS / "mamba", marks=needs_module("models.mamba"), id="mamba")
MAMBA2 = pytest.param(
    PRESETS / "mamba2", marks=needs_module("layers.mamba.ops.layernorm_gated"), id="mamba2"
)
MODELS = [pytest.param(JAMBA, id="jamba"), MAMBA, MAMBA2]


@pytest.fixture(scope="module")
def wide_jamba(tmp_path_factory):
    """What the preset is too small to have: shared key heads, and several experts per token."""
    config = json.loads((JAMBA / "config.json").read_text())
    config.update(
        hidden_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=4,
    )
    folder = tmp_path_factory.mktemp("wide-jamba")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_matches_reference(engine, folder=JAMBA, prompts=PROMPTS, **sampling):
    outputs = v0.generate(engine, prompts, **sampling)
    assert v0.distance_from_reference(outputs, folder) < TOLERANCE
    return outputs


@pytest.mark.parametrize("folder", MODELS)
def test_presets(folder):
    outputs = assert_matches_reference(v0.start(folder), folder)
    assert len({tuple(tokens) for tokens in v0.tokens_of(outputs)}) == len(PROMPTS)


def test_shared_key_heads_and_several_experts(wide_jamba):
    assert_matches_reference(v0.start(wide_jamba), wide_jamba)


def test_batched_equals_solo():
    engine = v0.start()
    solo = [v0.generate(engine, [prompt])[0] for prompt in PROMPTS]
    assert v0.tokens_of(v0.generate(engine, PROMPTS)) == v0.tokens_of(solo)


# Not multi-step with swap: vLLM repeats a swap on each of the steps, which corrupts the cache.
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"preemption_mode": "recompute"}, id="recompute"),
        pytest.param({"preemption_mode": "swap"}, id="swap"),
        pytest.param({"num_scheduler_steps": 4}, marks=multi_step, id="multi-step"),
    ],
)
def test_preemption(settings):
    engine = v0.start(**TINY_POOL, **settings)
    assert_matches_reference(engine)
    assert engine.scheduler[0].num_cumulative_preemption > 0


@chunked_prefill
def test_chunked_prefill_with_attention(wide_jamba):
    assert_matches_reference(v0.start(wide_jamba, **CHUNKED), wide_jamba)


@pytest.mark.parametrize("folder", [MAMBA, MAMBA2])
def test_chunked_prefill_without_attention(folder):
    assert_matches_reference(v0.start(folder, **CHUNKED), folder)


@multi_step
@pytest.mark.parametrize("disable_async", [False, True])
def test_multi_step(disable_async):
    assert_matches_reference(
        v0.start(num_scheduler_steps=8, disable_async_output_proc=disable_async)
    )


@async_output
@pytest.mark.parametrize("disable", [False, True])
def test_async_output_processing_is_on_unless_disabled(disable):
    engine = v0.start(disable_async_output_proc=disable)
    assert engine.model_config.use_async_output_proc is not disable
    assert engine.model_config.enforce_eager
    assert_matches_reference(engine)


def test_parallel_samples_diverge_from_one_prompt():
    outputs = assert_matches_reference(v0.start(), prompts=PROMPTS[2:5], n=2, temperature=1)
    assert len({tuple(tokens) for tokens in v0.tokens_of(outputs)}) == 6


def test_burst():
    engine = v0.start(max_num_seqs=256)
    outputs = v0.generate(engine, v0.prompts_of(*[1, 2, 3, 5] * 60), max_tokens=3)
    assert v0.distance_from_reference(outputs[::17]) < TOLERANCE


def test_async_engine_runs_the_model_in_another_thread():
    async def serve():
        front = vllm.AsyncLLMEngine.from_engine_args(
            v0.engine_args(vllm.AsyncEngineArgs, JAMBA), start_engine_loop=False
        )
        engine = front.engine
        # Have outputs returned, not passed to the front's loop, which is not running.
        engine.process_request_outputs_callback = None
        v0.load_reference_weights(engine, JAMBA)
        v0.add(engine, PROMPTS, temperature=1, seed=3)
        ended = []
        while engine.has_unfinished_requests():
            ended += [output for output in await engine.step_async(0) if output.finished]
        return ended

    outputs = asyncio.run(serve())
    assert len(outputs) == len(PROMPTS)
    assert v0.distance_from_reference(outputs) < TOLERANCE
