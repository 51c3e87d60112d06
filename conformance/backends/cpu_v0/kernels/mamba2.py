"""The kernels that only Mamba-2 has. It shares its convolution and decode step with Mamba-1."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from . import recurrence
from .layers import rms_norm
from .mamba import discretise, per_head, read_out


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    D: Tensor,
    z: None,
    dt_bias: Tensor,
    dt_softplus: bool,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    **_chunking: object,
) -> Tensor:
    """Prefill: `x` and `out` are (1, tokens, heads, head size). Returns each sequence's state.

    Sequences are told apart by `cu_seqlens` alone. vLLM's division of them into the GPU kernel's
    chunks is not read, so a mistake in it does not show here.
    """
    heads = x.shape[2]
    b, c = per_head(b[0], heads), per_head(c[0], heads)
    step = dt[0].unsqueeze(-1)
    decay, drive = discretise(x[0], step, a.view(-1, 1, 1), b, dt_bias[:, None], dt_softplus)
    if initial_states is None:
        initial_states = drive.new_zeros(len(cu_seqlens) - 1, *drive.shape[1:])
    states, final = recurrence.scan(decay, drive, initial_states, cu_seqlens)
    out[0] = read_out(states, x[0], c, D[:, None], z)
    return final


def rms_norm_gated(
    x: Tensor, weight: Tensor, *, bias: None, z: Tensor, eps: float, norm_before_gate: bool
) -> Tensor:
    out = torch.empty_like(x)
    rms_norm(out, x if norm_before_gate else x * silu(z), weight, eps)
    return out.mul_(silu(z)) if norm_before_gate else out
