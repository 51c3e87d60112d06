"""Which stand-in kernel goes where, in whichever layout this release of vLLM has."""

import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from conformance.backends.patching import hide_module, provide_module, replace, replace_function

from .kernels import attention, kv_cache, layers, mamba, mamba2, mamba_dense, moe, multi_step

_MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"

_COMPILED_MODULES = ("vllm._C", "vllm._moe_C", "vllm._punica_C")

_COMPILED_OPS: dict[str, dict[str, Callable[..., object]]] = {
    "_C": {
        "advance_step": multi_step.advance_step,
        "advance_step_flashattn": multi_step.advance_step,
        "fused_add_rms_norm": layers.fused_add_rms_norm,
        "rms_norm": layers.rms_norm,
        "silu_and_mul": layers.silu_and_mul,
        # Asked while vLLM is imported.
        "cutlass_scaled_mm_supports_fp8": lambda capability: False,
        "cutlass_scaled_mm_supports_block_fp8": lambda capability: False,
    },
    "_C_cache_ops": {
        "copy_blocks": kv_cache.copy_blocks,
        "reshape_and_cache_flash": kv_cache.write_slots,
        "swap_blocks": kv_cache.swap_blocks,
    },
    "_moe_C": {"topk_softmax": moe.topk_softmax},
}


def install() -> None:
    _bind_compiled_ops()
    _register_python_ops_for_cpu()
    # Only now can vLLM be imported.
    import_module("vllm.engine.llm_engine")
    _bind_attention()
    _bind_moe()
    _bind_mamba()


def _bind_compiled_ops() -> None:
    for name in _COMPILED_MODULES:
        provide_module(name)
    # vLLM takes a failed import of this to mean that it has no sleep mode.
    hide_module("vllm.cumem_allocator")
    for namespace, ops in _COMPILED_OPS.items():
        for name, stand_in in ops.items():
            setattr(getattr(torch.ops, namespace), name, stand_in)


def _register_python_ops_for_cpu() -> None:
    """vLLM registers some of its own Python functions as torch operators, for CUDA tensors only."""
    register = torch.library.Library.impl

    def impl(library: Any, name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        if library.ns == "vllm" and dispatch_key == "CUDA":
            dispatch_key = "CPU"
        register(library, name, fn, dispatch_key, **options)

    replace(torch.library.Library, impl=impl)


def _bind_attention() -> None:
    backend = import_module("vllm.attention.backends.flash_attn")
    # One release wraps the two functions in operators of the same names, and renames the originals.
    prefix = "_" if hasattr(backend, "_flash_attn_varlen_func") else ""
    replace(backend, **{f"{prefix}flash_attn_varlen_func": attention.varlen})
    replace(backend, **{f"{prefix}flash_attn_with_kvcache": attention.with_kv_cache})


def _bind_moe() -> None:
    module = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    replace_function(module, "fused_experts", moe.fused_experts)


def _bind_mamba() -> None:
    if find_spec("vllm.model_executor.layers.mamba") is None:
        _provide_mamba_packages()
        return
    conv = import_module(f"{_MAMBA_OPS}.causal_conv1d")
    ssm = import_module(f"{_MAMBA_OPS}.mamba_ssm")
    if "cache_indices" in inspect.signature(ssm.selective_scan_fn).parameters:
        replace_function(conv, "causal_conv1d_fn", mamba.causal_conv1d_fn)
        replace_function(ssm, "selective_scan_fn", mamba.selective_scan_fn)
    else:
        replace_function(conv, "causal_conv1d_fn", mamba_dense.causal_conv1d_fn_as_pair)
        replace_function(ssm, "selective_scan_fn", mamba_dense.selective_scan_fn)
    replace_function(conv, "causal_conv1d_update", mamba.causal_conv1d_update)
    replace_function(ssm, "selective_state_update", mamba.selective_state_update)
    # Mamba-2 is bound only in the form that writes into a given tensor and has a gated norm kernel.
    if find_spec(f"{_MAMBA_OPS}.layernorm_gated") is not None:
        norm = import_module(f"{_MAMBA_OPS}.layernorm_gated")
        replace_function(norm, "rms_norm_gated", mamba2.rms_norm_gated)
        scan = import_module(f"{_MAMBA_OPS}.ssd_combined")
        replace_function(scan, "mamba_chunk_scan_combined", mamba2.chunk_scan)


def _provide_mamba_packages() -> None:
    """The first releases with Jamba take its kernels from two separate CUDA packages."""
    provide_module(
        "causal_conv1d",
        causal_conv1d_fn=mamba_dense.causal_conv1d_fn,
        causal_conv1d_update=mamba.causal_conv1d_update,
    )
    provide_module(
        "mamba_ssm.ops.selective_scan_interface", selective_scan_fn=mamba_dense.selective_scan_fn
    )
    provide_module(
        "mamba_ssm.ops.triton.selective_state_update",
        selective_state_update=mamba.selective_state_update,
    )
