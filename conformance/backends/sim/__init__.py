"""The `sim` backend: vLLM's V1 front end, core, scheduler and cache managers over a small worker.

The model is built only so that its layers can say what cache they need. It never runs.
"""

from conformance.backends import cpu_v1
from conformance.backends.sim import unquantized

ENGINE_ARGS = {**cpu_v1.ENGINE_ARGS, "worker_cls": f"{__name__}.worker.SimWorker"}
CUDA_BRANCHES = cpu_v1.CUDA_BRANCHES


def install() -> None:
    """The same stand-in device as `cpu`, so that both resolve the same block sizes."""
    cpu_v1.install(with_kernels=False)
    unquantized.install()
