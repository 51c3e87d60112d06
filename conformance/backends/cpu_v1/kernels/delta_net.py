"""The gated delta net of Qwen3-Next, one token at a time.

A state is (value head, value channel, key channel). Parameters keep vLLM's names, since it passes
them by keyword.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from conformance.backends.cpu_v1.kernels.arrays import Array, sigmoid, softplus, view
from conformance.backends.patching import replace


def install() -> None:
    replace(
        qwen_gdn_linear_attn,
        fused_post_conv_prep=prepare_prefill,
        gather_initial_states=read_states,
        fla_chunk_gated_delta_rule=prefill,
        scatter_states=write_states,
        fused_sigmoid_gating_delta_rule_update=decode,
        fused_recurrent_gated_delta_rule_packed_decode=decode_packed,
    )


class Tokens(NamedTuple):
    """Each is by token and then by head."""

    queries: Array
    keys: Array
    values: Array
    log_decay: Array  # of the whole head, or of each key channel
    strength: Array

    def run(self, state: Array, start: int, end: int, out: Array) -> Iterator[Array]:
        """Gives the state after each token."""
        sharing = self.values.shape[1] // self.keys.shape[1]
        queries = self.queries[start:end].repeat(sharing, axis=1) * self.keys.shape[2] ** -0.5
        keys = self.keys[start:end].repeat(sharing, axis=1)
        for token, query, key in zip(range(start, end), queries, keys, strict=True):
            state = state * np.exp(self.log_decay[token]).reshape(len(state), 1, -1)
            error = self.values[token] - (state @ key[:, :, None])[..., 0]
            state += (self.strength[token][:, None] * error)[:, :, None] * key[:, None]
            out[token] = (state @ query[:, :, None])[..., 0]
            yield state

    def prefill(self, initial: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and each request's last state."""
        states, out = view(initial).copy(), np.zeros_like(self.values)
        for row, (start, end) in enumerate(pairwise(bounds.tolist())):
            for state in self.run(states[row], start, end, out):
                states[row] = state
        return torch.from_numpy(out[None]), torch.from_numpy(states)

    def decode(
        self, cache: Tensor, bounds: Sequence[int], blocks: Tensor, accepted: Tensor | None = None
    ) -> Tensor:
        """With drafts, the state after each has a column, and the last accepted one is read."""
        out, states = np.zeros_like(self.values), view(cache)
        tables = view(blocks).reshape(len(blocks), -1)
        for row, (start, end) in enumerate(pairwise(bounds)):
            column = 0 if accepted is None else int(accepted[row]) - 1
            if (source := tables[row, column]) > NULL_BLOCK_ID:
                for place, state in enumerate(self.run(states[source], start, end, out)):
                    if (target := tables[row, place]) > NULL_BLOCK_ID:
                        states[target] = state
        return torch.from_numpy(out[None])


def unit(vectors: Array) -> Array:
    result: Array = vectors / np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True) + 1e-6)
    return result


def _gated(
    parts: list[Array], a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, beta_scale: float
) -> Tokens:
    queries, keys, values = parts
    log_decay = -np.exp(view(A_log)) * softplus(view(a) + view(dt_bias))
    return Tokens(unit(queries), unit(keys), values, log_decay, beta_scale * sigmoid(view(b)))


def unpacked(packed: Tensor, value_heads: int, value_size: int, key_size: int) -> list[Array]:
    keys = (packed.shape[1] - value_heads * value_size) // 2
    parts = np.split(view(packed), (keys, 2 * keys), axis=1)
    sizes = (key_size, key_size, value_size)
    return [part.reshape(len(part), -1, size) for part, size in zip(parts, sizes, strict=True)]


def prepare_prefill(
    *,
    conv_output: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    num_k_heads: int,
    head_k_dim: int,
    head_v_dim: int,
    apply_l2norm: bool,
    output_g_exp: bool,
    beta_scale: float = 1.0,
) -> tuple[Tensor, ...]:
    if output_g_exp or not apply_l2norm:
        raise NotImplementedError("the cpu backend has only the Triton prefill of a delta net")
    parts = unpacked(conv_output, len(A_log), head_v_dim, head_k_dim)
    return tuple(map(torch.from_numpy, _gated(parts, a, b, A_log, dt_bias, beta_scale)))


def read_states(state: Tensor, indices: Tensor, has_initial_state: Tensor) -> Tensor:
    return torch.where(has_initial_state[:, None, None, None], state[indices], 0)


def write_states(state: Tensor, src: Tensor, indices: Tensor) -> None:
    state[indices] = src.to(state.dtype)


def prefill(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    **gpu_tuning: object,
) -> tuple[Tensor, Tensor]:
    tokens = Tokens(*(view(batch)[0] for batch in (q, k, v, g, beta)))
    return tokens.prefill(initial_state, cu_seqlens)


def decode(
    *,
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    inplace_final_state: bool,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
    num_accepted_tokens: Tensor | None = None,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    tokens = _gated([view(batch)[0] for batch in (q, k, v)], a, b, A_log, dt_bias, beta_scale)
    out = tokens.decode(initial_state, cu_seqlens.tolist(), ssm_state_indices, num_accepted_tokens)
    return out, initial_state


def decode_packed(
    *,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> None:
    """One token for each request."""
    tokens = _gated(unpacked(mixed_qkv, *initial_state.shape[1:]), a, b, A_log, dt_bias, 1.0)
    bounds = range(len(ssm_state_indices) + 1)
    out[:, 0] = tokens.decode(initial_state, bounds, ssm_state_indices)[0]
