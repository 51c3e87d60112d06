"""Normalisation and activation. Like the CUDA kernels, these write into their arguments."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
    scale = (x * x).mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    torch.mul(x * scale, weight, out=out)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    rms_norm(x, residual.add_(x), weight, epsilon)


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    torch.mul(silu(gate), up, out=out)
