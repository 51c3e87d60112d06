"""The parts of starting an engine that exist for a real device: probing, sizing and selecting."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from conformance.backends.patching import replace

_T = TypeVar("_T")

_DEFAULT_POOL_BLOCKS = 512


def install() -> None:
    from vllm.config import ModelConfig
    from vllm.worker.worker import Worker

    replace(Worker, determine_num_available_blocks=_size_pools)
    _select_flash_attention()
    if hasattr(ModelConfig, "verify_async_output_proc"):
        _allow_async_output_when_eager(ModelConfig)
    models = importlib.import_module("vllm.model_executor.models")
    if hasattr(models, "registry"):
        # A subprocess would import the model without the stand-ins, and take seconds.
        replace(models.registry, _run_in_subprocess=_run_here)


def _run_here(function: Callable[[], _T]) -> _T:
    return function()


def _size_pools(worker: Any) -> tuple[int, int]:
    """The numbers of device and swap blocks, which vLLM would derive from the GPU's free memory."""
    _run_short_profile(worker)
    block_bytes = worker.get_cache_block_size_bytes()
    if block_bytes == 0:
        return 0, 0
    cache = worker.cache_config
    longest_request = worker.model_config.max_model_len // cache.block_size + 1
    return max(_DEFAULT_POOL_BLOCKS, 2 * longest_request), int(
        cache.swap_space_bytes // block_bytes
    )


def _run_short_profile(worker: Any) -> None:
    """vLLM's profiling run, with the same requests but one token each.

    There is no memory to measure, but the run creates the Mamba cache, and on some releases its
    requests take slots and keep them.
    """
    scheduler = worker.scheduler_config
    token_budget = scheduler.max_num_batched_tokens
    scheduler.max_num_batched_tokens = min(token_budget, scheduler.max_num_seqs)
    try:
        with torch.inference_mode():
            worker.model_runner.profile_run()
    finally:
        scheduler.max_num_batched_tokens = token_budget


def _select_flash_attention() -> None:
    """Use the attention backend that most users get, and that multi-step scheduling needs.

    Its kernels want half precision and blocks of 16 tokens. The stand-ins need neither.
    """
    from vllm.attention import selector
    from vllm.attention.backends.flash_attn import FlashAttentionBackend

    if hasattr(selector, "which_attn_to_use"):
        choose = selector.which_attn_to_use

        def flash_or_none(*args: object, **kwargs: object) -> object:
            chosen = choose(*args, **kwargs)
            return chosen if chosen.name == "NO_ATTENTION" else selector._Backend.FLASH_ATTN

        replace(selector, which_attn_to_use=flash_or_none)
    else:
        path = f"{FlashAttentionBackend.__module__}.{FlashAttentionBackend.__name__}"
        replace(selector.current_platform, get_attn_backend_cls=lambda *_, **__: path)
    replace(FlashAttentionBackend, get_kv_cache_shape=staticmethod(_kv_cache_shape))


def _kv_cache_shape(
    num_blocks: int, block_size: int, num_kv_heads: int, head_size: int
) -> tuple[int, ...]:
    return 2, num_blocks, block_size, num_kv_heads, head_size


def _allow_async_output_when_eager(model_config: Any) -> None:
    """Users have CUDA graphs and so async output processing. Having no graphs must not lose it."""
    verify = model_config.verify_async_output_proc

    def verify_as_with_graphs(config: Any, *args: object, **kwargs: object) -> None:
        enforce_eager, config.enforce_eager = config.enforce_eager, False
        try:
            verify(config, *args, **kwargs)
        finally:
            config.enforce_eager = enforce_eager

    replace(model_config, verify_async_output_proc=verify_as_with_graphs)
