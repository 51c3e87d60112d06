"""Whatever the schedule, the engine computes what transformers does with the same weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from v1_engine import (
    FOLDER,
    PRESETS,
    WITHOUT_ATTENTION,
    add,
    finish,
    generate,
    logprobs_of,
    prompt,
    running,
    scheduler_of,
    tokens_of,
)

from conformance.backends.weights import redraw_weights

PROMPTS = [prompt(length) for length in (1, 2, 19, 37)]
LONG_BLOCKS = "kimi-linear"  # vLLM gives it 128 tokens, whatever is asked


class Reference:
    def __init__(self, preset, folder):
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(FOLDER / preset, use_mamba_kernels=False)
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        redraw_weights(self.model)
        self.model.save_pretrained(folder)
        shutil.copy(FOLDER / preset / "config.json", folder)
        self.folder = folder
        if preset == "kimi-linear":
            # It saves the dense layer under the name that the others' experts have.
            weights = load_file(path := folder / "model.safetensors")
            misnamed = "layers.0.block_sparse_moe", "layers.0.mlp"
            save_file({name.replace(*misnamed): each for name, each in weights.items()}, path)

    @torch.no_grad()
    def check(self, *outputs):
        for output in outputs:
            tokens = tokens_of(output)
            sequence = torch.tensor([output.prompt_token_ids + tokens[:-1]])
            logits = self.model(sequence, use_cache=False).logits[0, -len(tokens) :]
            logprobs, best = logits.log_softmax(dim=-1).max(dim=-1)
            assert tokens == best.tolist()
            assert logprobs_of(output) == pytest.approx(logprobs.tolist(), abs=1e-3)


# Transformers has no gate like kimi-k3's. Its kernels are those of kimi-linear.
@pytest.fixture(scope="module", params=[each for each in PRESETS if each != "kimi-k3"])
def preset(request):
    return request.param


@pytest.fixture(scope="module")
def reference(preset, tmp_path_factory):
    return Reference(preset, tmp_path_factory.mktemp(preset))


def test_batched_equals_solo(reference):
    with running(reference.folder, enable_chunked_prefill=False, block_size=16) as engine:
        batched = generate(engine, PROMPTS)
        solo = [generate(engine, [tokens])[0] for tokens in PROMPTS]
    reference.check(*batched)
    for together, alone in zip(batched, solo, strict=True):
        assert tokens_of(together) == tokens_of(alone)
        assert logprobs_of(together) == pytest.approx(logprobs_of(alone), abs=1e-4)


@pytest.mark.parametrize("threshold", [0, 2])
def test_chunked_prefill(reference, threshold):
    settings = {"max_num_batched_tokens": 7, "long_prefill_token_threshold": threshold}
    with running(reference.folder, block_size=8, async_scheduling=True, **settings) as engine:
        reference.check(*generate(engine, PROMPTS))


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_prefix_cache_hits(preset, reference, async_scheduling):
    settings = {"max_num_batched_tokens": 16, "async_scheduling": async_scheduling}
    shared = prompt(21)
    if preset == LONG_BLOCKS:
        settings |= {"max_model_len": 512, "max_num_batched_tokens": 512}
        shared = prompt(277)
    with running(reference.folder, enable_prefix_caching=True, **settings) as engine:
        first = generate(engine, [shared])
        later = generate(engine, [shared, shared + prompt(6), shared[:17] + prompt(9)])
    reference.check(*first, *later)
    assert all(output.num_cached_tokens for output in later[:2])


@pytest.mark.parametrize("caching", [False, True])
def test_preemption(preset, reference, caching):
    settings = {"max_model_len": 32, "enable_prefix_caching": caching, "async_scheduling": caching}
    # Mamba state does not grow, nor does a request within one block, so no pool runs out.
    is_steady = preset in (*WITHOUT_ATTENTION, LONG_BLOCKS)
    if not is_steady:
        settings["num_gpu_blocks_override"] = 18
    with running(reference.folder, scheduling_policy="priority", **settings) as engine:
        for index in range(3):
            add(engine, str(index), prompt(6, index), priority=-index, max_tokens=22)
        requests = list(scheduler_of(engine).requests.values())
        if is_steady:
            for _ in range(5):
                engine.step()
            engine.reset_prefix_cache(reset_running_requests=True)
        reference.check(*finish(engine).values())
    assert any(request.num_preemptions for request in requests)
