"""Round as a GPU's kernels do: compute in float32, and keep what is stored in the model's type."""

from functools import wraps
from types import FunctionType, SimpleNamespace

import torch

from conformance.backends import patching

_HALVES = (torch.float16, torch.bfloat16)


def _rounding(kernel):
    @wraps(kernel)
    def rounded(*args, **kwargs):
        widened = []

        def wide(value):
            if hasattr(value, "w13_weight"):
                weights = {
                    name: getattr(value, name).float() for name in ("w13_weight", "w2_weight")
                }
                return SimpleNamespace(activation=value.activation, **weights)
            if not (isinstance(value, torch.Tensor) and value.dtype in _HALVES):
                return value
            widened.append((value, copy := value.float()))
            return copy

        result = kernel(*map(wide, args), **{name: wide(each) for name, each in kwargs.items()})
        for narrow, copy in widened:
            # A cache shares its memory with other layers', so only what was written goes back.
            written = copy.view(torch.int32) != narrow.float().view(torch.int32)
            if written.any():
                narrow[written] = copy[written].to(narrow.dtype)
        if result is None or not widened or "state_dtype" in kwargs:
            return result
        return result.to(widened[0][0].dtype)

    return rounded


def install():
    """Before the kernels are imported."""
    replace = patching.replace

    def replace_rounding(owner, **stand_ins):
        for name, each in stand_ins.items():
            is_kernel = isinstance(each, FunctionType) and ".kernels." in each.__module__
            replace(owner, **{name: _rounding(each) if is_kernel else each})

    patching.replace = replace_rounding
