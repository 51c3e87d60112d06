"""State lives where vLLM says it does, shows in the output, and goes with its engine."""

import gc
import weakref

import pytest
import torch
from v1_engine import (
    HYBRIDS,
    PRESETS,
    add,
    finish,
    generate,
    logprobs_of,
    prompt,
    runner_of,
    running,
    scheduler_of,
    tokens_of,
)

from conformance.backends import cpu_v1
from conformance.backends.weights import redraw_weights


def caches_of(engine):
    """Each cache tensor, block first, with the index of its group."""
    layers = engine.vllm_config.compilation_config.static_forward_context
    for index, group in enumerate(runner_of(engine).kv_cache_config.kv_cache_groups):
        for name in group.layer_names:
            cache = layers[name].kv_cache
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                yield index, tensor


@pytest.mark.parametrize("preset", PRESETS)
def test_output_depends_on_the_requests_own_blocks_in_every_cache(preset):
    def run(tensor=None, group=None, own=True):
        add(engine, "a", prompt(13))
        engine.step()
        if tensor is not None:
            (request_id,) = scheduler_of(engine).requests
            held = scheduler_of(engine).kv_cache_manager.get_block_ids(request_id)
            free = set(range(len(tensor))).difference(*held)
            with torch.inference_mode():
                tensor[held[group] if own else sorted(free)] = 0 if own else 3
        return logprobs_of(finish(engine)["a"])

    with running(preset) as engine:
        intact = run()
        for group, tensor in caches_of(engine):
            assert run(tensor, group) != pytest.approx(intact, abs=0.05)
            assert run(tensor, group, own=False) == intact


@pytest.mark.parametrize("preset", PRESETS)
def test_drawn_weights_tell_prompts_apart(preset):
    # The prompts end alike, further back than the convolution reaches.
    prompts = [prompt(9, seed) + prompt(5) for seed in range(4)]
    with running(preset) as engine:
        outputs = generate(engine, prompts)
    assert len({tuple(tokens_of(output)) for output in outputs}) == len(prompts)
    assert all(len(set(tokens_of(output))) > 2 for output in outputs)


def test_drawn_weights_depend_on_nothing_but_the_model():
    first, second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8, dtype=torch.float16)
    generator_state = torch.get_rng_state()
    redraw_weights(first)
    redraw_weights(second)
    assert torch.equal(first.weight.half(), second.weight)
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize("preset", HYBRIDS)
def test_the_gpu_runner_runs_with_small_blocks(preset):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    with running(preset, enable_prefix_caching=True) as engine:
        assert type(runner_of(engine)) is GPUModelRunner
        assert engine.vllm_config.cache_config.block_size == 4


def test_an_engine_is_freed_when_the_next_starts():
    with running("nemotron-h") as engine:
        generate(engine, [prompt(5)])
        parts = [weakref.ref(part) for part in (runner_of(engine), scheduler_of(engine))]
    del engine
    with running("nemotron-h"):
        assert [part() for part in parts] == [None, None]
    assert gc.isenabled()


def test_an_engine_starts_after_one_that_could_not():
    with (
        pytest.raises(ValueError, match="KV cache"),
        running("nemotron-h", num_gpu_blocks_override=2),
    ):
        pass
    with running("nemotron-h") as engine:
        assert len(tokens_of(generate(engine, [prompt(5)])[0])) == 8


def test_installing_too_late_is_refused():
    with pytest.raises(RuntimeError, match="before vllm is imported"):
        cpu_v1.install()
