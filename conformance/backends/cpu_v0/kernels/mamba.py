"""The Mamba kernels that read and write the state cache themselves, through slot indices."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from . import recurrence
from .state_slots import StateSlots


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None,
    activation: str | None,
    metadata: object = None,
) -> Tensor:
    """`x` is (channels, tokens)."""
    slots = StateSlots(conv_states, cache_indices, len(query_start_loc) - 1)
    history = slots.read_resumed(has_initial_state)
    out, history = recurrence.convolve(x.T, history, weight, query_start_loc)
    slots.write(history)
    return slots.blank_skipped(activate(out, bias, activation), query_start_loc).T


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    *,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`x` is (sequences, channels)."""
    slots = StateSlots(conv_state, conv_state_indices, len(x))
    out, history = recurrence.convolve_one(x, slots.read(), weight)
    slots.write(history)
    return slots.blank_skipped(activate(out, bias, activation))


def selective_scan_fn(
    u: Tensor,
    ssm_states: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    *,
    delta_softplus: bool,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None,
) -> Tensor:
    """`u`, `delta` and `z` are (channels, tokens); `b` and `c` are (state size, tokens)."""
    slots = StateSlots(ssm_states, cache_indices, len(query_start_loc) - 1)
    decay, drive = discretise(u.T, delta.T, a, b.T, delta_bias, delta_softplus)
    initial = slots.read_resumed(has_initial_state)
    states, final = recurrence.scan(decay, drive, initial, query_start_loc)
    slots.write(final)
    return slots.blank_skipped(read_out(states, u.T, c.T, d, z.T), query_start_loc).T


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: Tensor | None,
    dt_bias: Tensor | None,
    *,
    dt_softplus: bool,
    state_batch_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x`, `dt` and `z` are (sequences, channels); `b` and `c` are (sequences, state size).

    Mamba-2 has a second axis in each: of heads in the first three, of groups in the last two.
    """
    if x.dim() == 3:
        b, c = per_head(b, x.shape[1]), per_head(c, x.shape[1])
    slots = StateSlots(state, state_batch_indices, len(x))
    decay, drive = discretise(x, dt, a, b, dt_bias, dt_softplus)
    states = drive.addcmul_(decay, slots.read())
    slots.write(states)
    result = slots.blank_skipped(read_out(states, x, c, d, z))
    return result if out is None else out.copy_(result)


def activate(x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"Mamba's convolution has no {activation} activation")
    if bias is not None:
        x = x + bias
    return x if activation is None else silu(x)


def discretise(
    x: Tensor, step: Tensor, a: Tensor, b: Tensor, step_bias: Tensor | None, use_softplus: bool
) -> tuple[Tensor, Tensor]:
    """How much of the state each token keeps, and what it adds: (tokens, channels, state size)."""
    if step_bias is not None:
        step = step + step_bias
    if use_softplus:
        step = softplus(step)
    return (step.unsqueeze(-1) * a).exp_(), (step * x).unsqueeze(-1) * b.unsqueeze(-2)


def read_out(states: Tensor, x: Tensor, c: Tensor, d: Tensor, gate: Tensor | None) -> Tensor:
    out = torch.addcmul((states * c.unsqueeze(-2)).sum(-1), x, d)
    return out if gate is None else out.mul_(silu(gate))


def per_head(per_group: Tensor, heads: int) -> Tensor:
    return per_group.repeat_interleave(heads // per_group.shape[1], dim=1)
