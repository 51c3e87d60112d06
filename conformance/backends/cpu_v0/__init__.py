"""The `cpu` backend for vLLM's V0 engine: an unmodified CUDA wheel, run with no GPU.

vLLM still believes that it has one CUDA device, and runs its own engine, scheduler, block
manager, GPU worker, model runner, Mamba cache and models. Only the device and its kernels are
replaced. The stand-ins address memory through vLLM's block tables, slot mappings and state
indices, so wrong bookkeeping gives wrong output, as it would on a GPU.

Not covered: CUDA graphs and their batch padding, races between streams, more than one device,
quantisation and LoRA.
"""

import functools
import gc
import os
import sys

ENGINE_ARGS: dict[str, object] = {
    # Half precision is slow on a CPU, and too coarse for comparing a batch with a solo run.
    "dtype": "float32",
    "enforce_eager": True,
    # In GiB: 8,192 tokens of the `jamba` preset. Every new engine allocates all of it.
    "swap_space": 1 / 128,
}


@functools.cache
def install() -> None:
    """Put the stand-ins in place for every thread of this process, and import vLLM over them."""
    if "vllm" in sys.modules:
        raise RuntimeError("the cpu backend must be installed before vLLM is imported")
    # vLLM allows one platform, and an installed hardware plugin would win over CUDA.
    os.environ["VLLM_PLUGINS"] = ""
    # The stand-in device is number 0, whichever real ones are hidden or chosen.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)

    from . import bindings, cuda_runtime, placement, startup

    cuda_runtime.install()
    placement.install()
    bindings.install()
    startup.install()

    # vLLM collects garbage whenever an engine starts. Spare it the objects of all these imports.
    gc.collect()
    gc.freeze()
