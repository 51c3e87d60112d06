"""Tiny V0 engines on the cpu backend, and the transformers models that they must agree with."""

import dataclasses
import functools
import itertools
import os
import random
from importlib.util import find_spec
from pathlib import Path

import pytest

from conformance import backends
from conformance.backends import cpu_v0
from conformance.process.supervisor.environment import for_vllm

os.environ.update(for_vllm(os.environ), HF_HUB_OFFLINE="1", VLLM_USE_V1="0")
cpu_v0.install()

import torch  # noqa: E402
import transformers  # noqa: E402
import vllm  # noqa: E402

from conformance.backends.weights import redraw_weights  # noqa: E402

PRESETS = Path(backends.__file__).parent / "presets"
JAMBA = PRESETS / "jamba"
TOLERANCE = 1e-3

# Never reused, and clear of the numbers that vLLM's profiling run takes as IDs.
_REQUEST_IDS = itertools.count(1000)


def needs_setting(name):
    names = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    return pytest.mark.skipif(name not in names, reason=f"this release has no {name}")


def needs_module(name):
    try:
        missing = find_spec(f"vllm.model_executor.{name}") is None
    except ModuleNotFoundError:
        missing = True
    return pytest.mark.skipif(missing, reason=f"this release has no {name}")


@functools.cache
def reference_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder, use_mamba_kernels=False)
    model = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.float32)
    redraw_weights(model)
    return model.eval()


def engine_args(kind, folder, **settings):
    settings = {"max_num_seqs": 16, "max_model_len": 64, **cpu_v0.ENGINE_ARGS, **settings}
    return kind(
        model=str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        disable_log_stats=True,
        **settings,
    )


def worker_of(engine):
    return engine.model_executor.driver_worker


def model_of(engine):
    runner = worker_of(engine).model_runner
    # The multi-step runner wraps the plain one.
    return vars(runner).get("_base_model_runner", runner).model


def load_reference_weights(engine, folder):
    model_of(engine).load_weights(reference_model(folder).named_parameters())


def start(folder=JAMBA, **settings):
    engine = vllm.LLMEngine.from_engine_args(engine_args(vllm.EngineArgs, folder, **settings))
    load_reference_weights(engine, folder)
    return engine


def prompts_of(*lengths):
    draw = random.Random(0)
    return [[draw.randrange(3, 256) for _ in range(length)] for length in lengths]


def add(engine, prompts, **sampling):
    defaults = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 3}
    for prompt in prompts:
        params = vllm.SamplingParams(detokenize=False, **defaults | sampling)
        engine.add_request(str(next(_REQUEST_IDS)), {"prompt_token_ids": prompt}, params)


def finish(engine):
    """The final outputs, in the order that their requests were added."""
    ended = []
    for _ in range(1000):
        if not engine.has_unfinished_requests():
            return sorted(ended, key=lambda output: int(output.request_id))
        ended += [output for output in engine.step() if output.finished]
    raise AssertionError("the engine did not finish")


def generate(engine, prompts, **sampling):
    add(engine, prompts, **sampling)
    outputs = finish(engine)
    assert [list(output.prompt_token_ids) for output in outputs] == prompts
    return outputs


def tokens_of(outputs):
    return [list(choice.token_ids) for output in outputs for choice in output.outputs]


def distance_from_reference(outputs, folder=JAMBA):
    """The largest gap between a reported logprob and the reference's, given the same tokens."""
    gaps = []
    for output in outputs:
        prompt = list(output.prompt_token_ids)
        for choice in output.outputs:
            tokens = torch.tensor([prompt + list(choice.token_ids)[:-1]])
            with torch.no_grad():
                logits = reference_model(folder)(tokens, use_cache=False).logits
            expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
            for row, reported in zip(expected, choice.logprobs, strict=True):
                gaps += [abs(row[token] - entry.logprob) for token, entry in reported.items()]
    return float(torch.stack(gaps).max())
