"""vLLM's CUDA platform, told only what it cannot ask an H100's driver.

It chooses backends itself.
"""

import os
from importlib import import_module
from importlib.util import find_spec

import torch
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability, Platform


class PaperCuda(NonNvmlCudaPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config.compilation import CompilationMode, CUDAGraphMode

        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "conformance.backends.cpu_v1.worker.StandInWorker"
            with open(os.environ["PAPER_CUDA_LOG"], "a") as log:
                print(os.getpid(), file=log)
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]
        vllm_config.cache_config.enable_extensible_kv_cache = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        """Both vLLM's choice and the backend that has stand-ins must accept the settings."""
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        super().get_attn_backend_cls(selected_backend, *args, **kwargs)
        return super().get_attn_backend_cls(AttentionBackendEnum.TRITON_ATTN, *args, **kwargs)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "paper"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config):
        return Platform.get_default_ir_op_priority(vllm_config)

    @classmethod
    def get_device_communicator_cls(cls):
        return Platform.get_device_communicator_cls()

    device_count = num_compute_units = classmethod(lambda *_: 1)
    get_current_memory_usage = classmethod(lambda *_: 0.0)
    import_kernels = set_device = manual_seed_all = classmethod(lambda *_: None)
    is_pin_memory_available = is_integrated_gpu = classmethod(lambda *_: False)
    is_current_stream_capturing = use_custom_op_collectives = classmethod(lambda *_: False)


def install():
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    # NumPy, in which the sampler's kernels run, has no bfloat16. They widen the logits anyway.
    rounded = LogitsProcessor.forward
    LogitsProcessor.forward = lambda *args, **kwargs: rounded(*args, **kwargs).float()
    # On an H100 the experts' router would take a kernel that CUTLASS compiles.
    gate = import_module("vllm.model_executor.layers.fused_moe.router.gate_linear").GateLinear
    gate._register_sm90_bf16x3_warmup = lambda self: vars(self).update(
        allow_bf16x3_router_gemm=False
    )
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    # CUDA's runtime for offloading needs a driver, and the stand-in's takes its place.
    if find_spec(runtimes := "vllm.v1.kv_offload.cpu.platforms"):
        del import_module(f"{runtimes}.factory").DeviceRuntimeFactory._registry[PaperCuda._enum]
