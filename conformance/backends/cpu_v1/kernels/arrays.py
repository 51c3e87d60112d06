"""NumPy views of tensors, and the activations that the stand-ins share."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

Array: TypeAlias = npt.NDArray[Any]


def view(tensor: torch.Tensor) -> Array:
    """The tensor's own memory: a write to the view is a write to the tensor."""
    array: Array = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    return array


def softplus(x: Array) -> Array:
    result: Array = np.logaddexp(x, 0)
    return result


def sigmoid(x: Array) -> Array:
    # In a form that cannot overflow.
    result: Array = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result


def silu(x: Array) -> Array:
    result: Array = x * sigmoid(x)
    return result
