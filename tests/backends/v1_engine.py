"""Builds and drives V1 engines on the cpu backend. Importing this installs the backend."""

import contextlib
import os
import random
from pathlib import Path

from conformance import backends
from conformance.backends import cpu_v1
from conformance.drive.loader import take_branches
from conformance.process.supervisor.environment import for_vllm

os.environ.update(for_vllm(os.environ), HF_HUB_OFFLINE="1")
cpu_v1.install()
take_branches(cpu_v1.CUDA_BRANCHES)

from vllm import EngineArgs, LLMEngine, ModelRegistry, SamplingParams  # noqa: E402

from conformance.backends.models import presets_among  # noqa: E402
from conformance.backends.weights import redraw_weights  # noqa: E402
from conformance.trace.model import LACKING_ON, PRESETS_WITH_IMAGES  # noqa: E402

FOLDER = Path(backends.__file__).parent / "presets"
# The language model of the one with images is qwen3-next's, and its encoder has no stand-in.
PRESETS = [
    preset
    for preset in presets_among(ModelRegistry.get_supported_archs())
    if preset not in (*PRESETS_WITH_IMAGES, *LACKING_ON["cpu"])
]
HYBRIDS = [preset for preset in PRESETS if preset in ("jamba", "nemotron-h", "qwen3-next")]
WITHOUT_ATTENTION = ("mamba", "mamba2")
SETTINGS = {
    "block_size": 4,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": False,
    "async_scheduling": False,
}


@contextlib.contextmanager
def running(model, **settings):
    """An engine for a preset, with drawn weights, or for a folder, with its own."""
    is_preset = model in PRESETS
    engine = LLMEngine.from_engine_args(
        EngineArgs(
            model=str(FOLDER / model if is_preset else model),
            load_format="dummy" if is_preset else "auto",
            skip_tokenizer_init=True,
            **{**cpu_v1.ENGINE_ARGS, **SETTINGS, **settings},
        )
    )
    try:
        if is_preset:
            redraw_weights(runner_of(engine).model)
        yield engine
    finally:
        engine.engine_core.shutdown()


def scheduler_of(engine):
    return engine.engine_core.engine_core.scheduler


def runner_of(engine):
    return engine.engine_core.engine_core.model_executor.driver_worker.worker.model_runner


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, 256), k=length)


def add(engine, request_id, tokens, priority=0, **sampling):
    defaults = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
    params = SamplingParams(**{**defaults, **sampling})
    engine.add_request(request_id, {"prompt_token_ids": tokens}, params, priority=priority)


def finish(engine):
    """The last output of each request, by ID, with every child's completion."""
    last = {}
    for _ in range(1000):
        if not engine.has_unfinished_requests():
            return last
        for output in engine.step():
            last.setdefault(output.request_id, output).add(output, aggregate=False)
    raise AssertionError("the engine did not finish")


def generate(engine, prompts, **sampling):
    for index, tokens in enumerate(prompts):
        add(engine, str(index), tokens, **sampling)
    last = finish(engine)
    return [last[str(index)] for index in range(len(prompts))]


def tokens_of(output):
    return list(output.outputs[0].token_ids)


def logprobs_of(output):
    completion = output.outputs[0]
    steps = zip(completion.token_ids, completion.logprobs, strict=True)
    return [candidates[token].logprob for token, candidates in steps]
