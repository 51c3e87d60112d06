"""The older Mamba-1 prefill kernels, which start from no state and leave storing it to the model.

Tensors are (sequences, channels, tokens), and all sequences of a call have one length.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import recurrence
from .mamba import activate, discretise, read_out


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None
) -> Tensor:
    width = weight.shape[1]
    windows = pad(x, (width - 1, 0)).unfold(2, width, 1).transpose(1, 2)
    return activate((windows * weight).sum(-1), bias, activation).transpose(1, 2)


def causal_conv1d_fn_as_pair(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None
) -> tuple[Tensor, None]:
    """vLLM's first copy of the kernel also returns the final state, or None if not asked to."""
    return causal_conv1d_fn(x, weight, bias, activation=activation), None


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    *,
    delta_softplus: bool,
    return_last_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    sequences, channels, length = u.shape
    u, delta, b, c, z = (each.transpose(1, 2).flatten(0, 1) for each in (u, delta, b, c, z))
    decay, drive = discretise(u, delta, a, b, delta_bias, delta_softplus)
    bounds = torch.arange(0, len(u) + 1, length)
    states, final = recurrence.scan(decay, drive, u.new_zeros(sequences, *a.shape), bounds)
    out = read_out(states, u, c, d, z).reshape(sequences, length, channels).transpose(1, 2)
    return (out, final) if return_last_state else out
