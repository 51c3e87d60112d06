"""Run in place of the child's script, with the file that logs engines before its arguments."""

import os
import sys
from pathlib import Path

# The rest of `tests` needs our dependencies, which this interpreter lacks.
sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[2]))

from conformance.backends import accelerator, cpu_v1
from conformance.backends.cpu_v1 import plugin
from conformance.backends.patching import hide_module, provide_module
from conformance.drive import loader
from conformance.process.engine_side import fork_server

install, fork = loader.install, fork_server._ForkServer.fork


def install_paper(backend, generation):
    if backend != "gpu":
        return install(backend, generation)
    # These need a driver to load.
    provide_module("vllm._C_stable_libtorch")
    provide_module("vllm.vllm_flash_attn._vllm_fa2_C")
    provide_module("vllm.vllm_flash_attn._vllm_fa3_C")
    hide_module("vllm.cumem_allocator")
    import torch

    for kind in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{kind}", lambda _: False)
    # A layer binds it as it is made, and runs its native form.
    torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    import half_precision

    half_precision.install()
    plugin.platform_class = lambda: "paper_platform.PaperCuda"
    plugin.platform_class.__name__ = "platform_class"
    cpu_v1.install()
    loader.take_branches(cpu_v1.CUDA_BRANCHES)

    import paper_platform

    paper_platform.install()
    return {}


def fork_loaded(self):
    """With no driver to spoil a fork, each process need not import vLLM again."""
    self.preload("gpu")
    return fork(self)


loader.install, fork_server._ForkServer.fork = install_paper, fork_loaded
accelerator.why_none = lambda: None
os.environ["PAPER_CUDA_LOG"] = sys.argv[1]
fork_server.serve(*map(int, sys.argv[-3:]))
