"""Stand-ins for the model's kernels.

They take the arguments of the kernels they replace, and reach the caches only through the block
tables, slot mappings and state indices that vLLM passes, so wrong bookkeeping gives wrong output.
They compute with NumPy views of the tensors: at these sizes the cost is per call, and NumPy's is
a fraction of torch's.
"""

from importlib import import_module

from conformance.backends.cpu_v1.kernels import attention, convolution, experts, sampling, scan


def install() -> None:
    # The convolution comes first: vLLM's Mamba layers bind its functions when they are imported.
    convolution.install()
    scan.install()
    # Only now, since it imports a Mamba layer.
    import_module(f"{__name__}.delta_net").install()
    attention.install()
    experts.install()
    sampling.install()
