"""Stand-ins for the model's kernels.

They take the arguments of the kernels they replace, and reach the caches only through the block
tables, slot mappings and state indices that vLLM passes, so wrong bookkeeping gives wrong output.
They compute with NumPy views of the tensors: at these sizes the cost is per call, and NumPy's is
a fraction of torch's.
"""

from contextlib import suppress
from importlib import import_module

from conformance.backends.cpu_v1.kernels import attention, convolution, experts, sampling, scan

# The layers with a state whose kernels all have stand-ins.
STATE_LAYERS = {"MambaMixer", "MambaMixer2", "ShortConv"}
# Few models have these, so their stand-ins are imported only then.
_OF_KIMI = {"KimiGatedDeltaNetAttention", "KimiK3DeltaAttention"}
# These tell their kernels of no drafts, so no stand-in could take any back.
TAKE_NO_DRAFTS = {"MambaMixer"}


def install() -> None:
    # The convolution comes first: vLLM's Mamba layers bind its functions when they are imported.
    convolution.install()
    scan.install()
    # Only now, since it imports a Mamba layer. A build whose delta net differs runs other models.
    with suppress(ImportError, AttributeError):
        import_module(f"{__name__}.delta_net").install()
        STATE_LAYERS.add("QwenGatedDeltaNetAttention")
    attention.install()
    experts.install()
    sampling.install()


def install_for(layer: str) -> None:
    if layer in _OF_KIMI - STATE_LAYERS:
        with suppress(ImportError, AttributeError):
            import_module(f"{__name__}.kimi").install()
            STATE_LAYERS.update(_OF_KIMI)
