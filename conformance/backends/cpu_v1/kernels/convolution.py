"""Mamba's causal convolution, whose state is the last few inputs of each request."""

from itertools import pairwise

import numpy as np
import torch
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from conformance.backends.cpu_v1.kernels.arrays import Array, silu, view
from conformance.backends.patching import replace


def install() -> None:
    replace(causal_conv1d, causal_conv1d_fn=prefill, causal_conv1d_update=decode)


def prefill(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor,
    cache_indices: torch.Tensor,
    has_initial_state: torch.Tensor,
    activation: str | None,
    metadata: object,
) -> torch.Tensor:
    """`x` is (channel, token). `metadata` only says how a GPU is to divide the work."""
    inputs, states, taps = view(x), view(conv_states), view(weight)
    reach = taps.shape[1] - 1
    blocks, resumes = cache_indices.tolist(), has_initial_state.tolist()
    out = np.zeros_like(inputs)
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        if blocks[row] == NULL_BLOCK_ID or start == end:
            continue
        state = states[blocks[row], :, :reach]
        history = state if resumes[row] else np.zeros_like(state)
        window = np.concatenate((history, inputs[:, start:end]), axis=1)
        out[:, start:end] = _convolve(window, taps)
        state[:] = window[:, -reach:]
    return torch.from_numpy(_activate(out.T, bias, activation).T)


def decode(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    *,
    conv_state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None = None,
    query_start_loc: torch.Tensor | None = None,
    max_query_len: int = -1,
    validate_data: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x` is (token, channel), with one token per request unless there are drafts."""
    inputs, states, taps = view(x).T, view(conv_state), view(weight)
    reach = taps.shape[1] - 1
    blocks = view(conv_state_indices).reshape(len(conv_state_indices), -1)[:, 0].tolist()
    bounds = range(len(blocks) + 1) if query_start_loc is None else query_start_loc.tolist()
    accepted = None if num_accepted_tokens is None else num_accepted_tokens.tolist()
    sums = np.zeros_like(inputs)
    for row, block in enumerate(blocks):
        start, end = bounds[row], bounds[row + 1]
        if block == NULL_BLOCK_ID or start == end:
            continue
        # With drafts the state keeps every input of the last step, and is read from the last
        # one that was accepted.
        first = 0 if accepted is None else accepted[row] - 1
        history = states[block, :, first : first + reach]
        window = np.concatenate((history, inputs[:, start:end]), axis=1)
        sums[:, start:end] = _convolve(window, taps)
        kept = window[:, -reach:] if accepted is None else window[:, 1:]
        states[block, :, : kept.shape[1]] = kept
    result = torch.from_numpy(_activate(sums.T, bias, activation))
    return result if out is None else out.copy_(result)


def _convolve(window: Array, taps: Array) -> Array:
    width = taps.shape[1]
    length = window.shape[1] - width + 1
    spans = window[:, np.arange(length)[:, None] + np.arange(width)]
    result: Array = (spans @ taps[:, :, None])[:, :, 0]
    return result


def _activate(x: Array, bias: torch.Tensor | None, activation: str | None) -> Array:
    x = np.ascontiguousarray(x if bias is None else x + view(bias))
    return silu(x) if activation in ("silu", "swish") else x
