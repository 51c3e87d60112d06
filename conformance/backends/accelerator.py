"""Whether vLLM has an accelerator to run on."""

from importlib.metadata import entry_points
from importlib.util import find_spec


def why_none() -> str | None:
    import torch

    if torch.cuda.is_available():
        return None
    has_other_device = hasattr(torch, "accelerator") and torch.accelerator.is_available()
    may_have_plugin = entry_points(group="vllm.platform_plugins") or find_spec("libtpu")
    # Asking vLLM takes many seconds, so it is asked only where its answer could be yes.
    if not (has_other_device or may_have_plugin):
        return "torch finds no device and no vLLM platform plugin is installed"

    from vllm.platforms import current_platform

    if current_platform.is_cpu() or type(current_platform).__name__ == "UnspecifiedPlatform":
        return f"vLLM resolved {type(current_platform).__name__}"
    return None


def count() -> int:
    """How many there are, given that there is one. Only CUDA's kind can be shared out."""
    import torch

    return max(1, int(torch.cuda.device_count()))
