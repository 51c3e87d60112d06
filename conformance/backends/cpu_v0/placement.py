"""Tensors that are asked for on the GPU, or in pinned memory, land in ordinary memory.

Only the few torch functions that take a device are wrapped. A `TorchFunctionMode` would tax every
operation, and would hold in one thread only.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext

from conformance.backends.patching import replace

_FACTORIES = (
    "arange",
    "as_tensor",
    "empty_like",
    "empty_strided",
    "full",
    "ones",
    "rand",
    "randn",
    "tensor",
    "zeros",
    "zeros_like",
)


def install() -> None:
    for name in _FACTORIES:
        replace(torch, **{name: _placed_on_cpu(getattr(torch, name))})
    replace(torch, empty=_with_fixed_contents(_placed_on_cpu(torch.empty)))
    replace(torch, Generator=_generator_type(torch.Generator))
    replace(torch.Tensor, to=_given_cpu(torch.Tensor.to))
    replace(torch.Tensor, cuda=_stay)
    replace(torch.Tensor, pin_memory=_stay)
    # This is what `with torch.device(...)` enters.
    replace(DeviceContext, __init__=_given_cpu(DeviceContext.__init__))


def _is_gpu(device: object) -> bool:
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    return isinstance(device, str) and device.startswith("cuda")


def _placed_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _with_fixed_contents(empty: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Reading a Mamba slot that nobody wrote must be wrong, and wrong the same way in a replay."""

    @functools.wraps(empty)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = empty(*args, **kwargs)
        return tensor.fill_(1) if _is_gpu(kwargs.get("device")) else tensor

    return create


def _given_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method whose first argument may be a device."""

    def call(self: object, *args: Any, **kwargs: Any) -> Any:
        if args and _is_gpu(args[0]):
            args = ("cpu", *args[1:])
        elif _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return method(self, *args, **kwargs)

    return call


def _generator_type(real: Any) -> type:
    # A class, since annotations are evaluated with it.
    class Generator(real):
        def __new__(cls, device: object = "cpu") -> Any:
            return real("cpu")

    return Generator


def _stay(tensor: torch.Tensor, *_args: object, **_kwargs: object) -> torch.Tensor:
    return tensor
