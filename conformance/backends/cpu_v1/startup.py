"""Cuts what a server pays once, but a fuzzer would pay for each of its many engines."""

import contextlib
import gc
import importlib
import time
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

from conformance.backends.patching import replace

_POLL_SECONDS = 0.0001
_LOADED_LATE = (
    "model_executor.layers.mamba.mamba_mixer2",
    "model_executor.layers.quantization.online.base",
    "renderers.hf",
    "v1.engine.llm_engine",
    "v1.executor.multiproc_executor",
    "v1.worker.gpu_worker",
)
# What only some engines import. It takes seconds, in each new process.
_LOADED_BY_SOME = (
    "model_executor.models.gemma3",
    "model_executor.models.gemma4",
    "model_executor.models.llama4",
    "model_executor.models.llama_eagle",
    "model_executor.models.mamba2",
    "model_executor.models.nemotron_h",
    "model_executor.models.qwen3_5",
    "model_executor.models.qwen3_next_mtp",
    "model_executor.models.transformers",
    "tokenizers.mistral",
    "v1.engine.async_llm",
)
_MODULES_THAT_COLLECT = (
    "vllm.distributed.parallel_state",
    "vllm.model_executor.model_loader.base_loader",
    "vllm.utils.gc_utils",
    "vllm.utils.mem_utils",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.worker.gpu_worker",
)


@contextlib.contextmanager
def long_lived_imports() -> Iterator[None]:
    """Keep the garbage collector away from what is created inside, now and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_engine() -> None:
    """Import now what the first engine would, so that it too counts as long-lived."""
    for module in _LOADED_LATE:
        importlib.import_module(f"vllm.{module}")


def prepare_for_many_engines() -> None:
    with long_lived_imports():
        for module in (*(f"vllm.{each}" for each in _LOADED_BY_SOME), "torch._inductor.compile_fx"):
            # An engine that needs it imports it again, and reports why it cannot.
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        for prepare in (_configure_logging, _map_weight_names):
            with contextlib.suppress(ImportError, AttributeError):
                prepare()


def _configure_logging() -> None:
    """As each process's first engine would. It visits every logger once for each other one."""
    config = importlib.import_module("vllm.config.logging").LoggingConfig()
    importlib.import_module("vllm.logger").configure_logging_if_needed(config)


def _map_weight_names() -> None:
    """The first model that runs on Transformers' layers builds this table, of every model."""
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")


def keep_what_engines_share() -> None:
    """Each would make the same process groups, of itself alone."""
    replace(
        importlib.import_module("vllm.v1.engine.core"), cleanup_dist_env_and_memory=lambda: None
    )


def skip_full_collections() -> None:
    """vLLM thaws and scans the whole heap several times per engine, to hand GPU memory back.

    The stand-in worker collects once instead, as it starts.
    """
    idle = SimpleNamespace(**vars(gc))
    replace(idle, collect=lambda generation=2: 0, freeze=lambda: None, unfreeze=lambda: None)
    for module in map(importlib.import_module, _MODULES_THAT_COLLECT):
        if hasattr(module, "gc"):
            replace(module, gc=idle)


def sleep_between_polls() -> None:
    """Workers spin while they wait for a step, on cores that the engine's other processes need."""
    module = importlib.import_module("vllm.distributed.device_communicators.shm_broadcast")
    if hasattr(module, "sched_yield"):
        replace(module, sched_yield=partial(time.sleep, _POLL_SECONDS))


def inspect_models_in_process() -> None:
    """vLLM uses a subprocess to keep CUDA uninitialised. That one would lack the stand-ins."""
    registry = importlib.import_module("vllm.model_executor.models.registry")
    replace(registry, _run_in_subprocess=lambda inspect_model: inspect_model())
