"""Runs the V1 engine of vLLM's CUDA wheel with no GPU.

The engine, scheduler, cache managers, GPU model runner and model classes are vLLM's own. So are
the Triton kernels with which the runner keeps its books and samples, which are interpreted.
Replaced are the device, its graphs, and the kernels for attention, Mamba and experts.

Not reproduced: anything that depends on the host running ahead of the device, since every
launch here has finished when it returns.
"""

import os
import sys

from conformance.backends.cpu_v1 import plugin

ENGINE_ARGS: dict[str, object] = {"dtype": "float32", "enforce_eager": True}
# vLLM's functions that ask a tensor whether it is on CUDA, and how. They are told that it is.
CUDA_BRANCHES = {
    "v1.worker.utils:copy_kv_cache_blocks_inplace": 'device.type == "cuda"',
    "v1.worker.mamba_utils:MambaSpecDecodeGPUContext.compute_aligned_state_indices": (
        "seq_lens.is_cuda"
    ),
    **{
        f"model_executor.layers.mamba.ops.{name}:{name}": "state.is_cuda"
        for name in ("gather_initial_states", "scatter_states")
    },
}

_ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    # Hides any real GPU. It is also the one case in which vLLM keeps Triton on with no driver.
    "CUDA_VISIBLE_DEVICES": "",
    # The plugins that may load.
    "VLLM_PLUGINS": plugin.NAME,
    # Where a release still has two model runners, the one that later releases kept.
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}


def install(with_kernels: bool = True) -> None:
    """Make the stand-in device vLLM's platform. Call it once, before vLLM is imported."""
    for module in ("vllm", "triton"):
        if module in sys.modules:
            raise RuntimeError(f"the cpu backend must be installed before {module} is imported")
    os.environ.update(_ENVIRONMENT)

    from conformance.backends.cpu_v1 import startup

    with startup.long_lived_imports():
        # vLLM's modules choose their code paths as they are imported, so the order matters.
        plugin.activate()

        from conformance.backends import loopback
        from conformance.backends.cpu_v1 import device

        device.install()
        loopback.keep_stores_to_their_host()
        if with_kernels:
            from conformance.backends.cpu_v1 import interpreter, kernels

            kernels.install()
            interpreter.install()
        startup.import_engine()

        from conformance.backends.cpu_v1 import block_copies

        block_copies.install()
        startup.keep_what_engines_share()
        startup.skip_full_collections()
        startup.sleep_between_polls()
        startup.inspect_models_in_process()
