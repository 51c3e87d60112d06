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
        return f"torch {torch.__version__} finds no device and no vLLM platform plugin is installed"

    from vllm.platforms import current_platform

    if current_platform.is_cpu() or type(current_platform).__name__ == "UnspecifiedPlatform":
        return f"vLLM resolved {type(current_platform).__name__}"
    return None


def why_unusable() -> str | None:
    """NVML lists a card even where the driver is too old for torch's CUDA."""
    import torch

    try:
        if torch.cuda.is_available():
            torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        return f"torch, built for CUDA {torch.version.cuda}, cannot use the device: {reason}"
    return None


def count() -> int:
    """How many there are, given that there is one. Only CUDA's kind can be shared out."""
    import torch

    return max(1, int(torch.cuda.device_count()))


def describe() -> str:
    import torch

    if not torch.cuda.is_available():
        return f"a platform plugin's device, with torch {torch.__version__}"
    card = torch.cuda.get_device_properties(0)
    size = f"{card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
    return f"{count()} x {card.name} ({size}), with torch {torch.__version__}"
