"""Kimi's delta net, which decays each key channel by itself, and its fused writes of latent keys.

Parameters keep vLLM's names, since it passes them by keyword.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.models.kimi_k3.nvidia import mla
from vllm.models.kimi_k3.nvidia.ops.third_party import kda as kernels

from conformance.backends.cpu_v1.kernels import latent
from conformance.backends.cpu_v1.kernels.arrays import Array, sigmoid, softplus, view
from conformance.backends.cpu_v1.kernels.delta_net import Tokens, unit, unpacked
from conformance.backends.patching import replace


def install() -> None:
    replace(
        kernels,
        chunk_kda_with_fused_gate=prefill,
        fused_recurrent_kda=decode,
        fused_recurrent_kda_packed_decode=decode_packed,
    )
    replace(
        mla,
        fused_mla_kv_concat=_keys,
        fused_mla_key_concat_kv_cache_insert=_write_prefill,
        fused_mla_decode_q_concat_kv_cache_insert=_write_decode,
    )


def _gated(
    parts: list[Array],
    bias: Tensor,
    *,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    lower_bound: float | None,
    **always_on: object,
) -> Tokens:
    queries, keys, values = parts
    rate = np.exp(view(A_log)).reshape(-1, 1)
    gate = view(raw_g)[0] + view(bias).reshape(len(rate), -1)
    log_decay = lower_bound * sigmoid(rate * gate) if lower_bound else -rate * softplus(gate)
    return Tokens(unit(queries), unit(keys), values, log_decay, sigmoid(view(raw_beta)[0]))


def prefill(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_bias: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    **gates: Tensor,
) -> tuple[Tensor, Tensor]:
    """A checkpoint is a request's state after so many of these tokens, for the prefix cache."""
    tokens = _gated([view(batch)[0] for batch in (q, k, v)], g_bias, **gates)
    result, states = tokens.prefill(initial_state, cu_seqlens)
    if checkpoint_state is not None and checkpoint_offsets is not None:
        unused = np.zeros_like(tokens.values)
        for row, offset in enumerate(checkpoint_offsets.tolist()):
            start = int(cu_seqlens[row])
            for state in tokens.run(view(initial_state)[row], start, start + offset, unused):
                view(checkpoint_state)[row] = state
    return _into(out, result), states


def decode(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt_bias: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    out: Tensor | None = None,
    **gates: Tensor,
) -> tuple[Tensor, Tensor]:
    tokens = _gated([view(batch)[0] for batch in (q, k, v)], dt_bias, **gates)
    bounds = cu_seqlens.tolist()
    result = tokens.decode(initial_state, bounds, ssm_state_indices, num_accepted_tokens)
    return _into(out, result), initial_state


def decode_packed(
    *,
    mixed_qkv: Tensor,
    dt_bias: Tensor,
    initial_state: Tensor,
    state_indices: Tensor,
    out: Tensor | None = None,
    **gates: Tensor,
) -> tuple[Tensor, Tensor]:
    """One token for each request."""
    tokens = _gated(unpacked(mixed_qkv, *initial_state.shape[1:]), dt_bias, **gates)
    result = tokens.decode(initial_state, range(len(state_indices) + 1), state_indices)
    return _into(out, result), initial_state


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)


def _keys(k_nope: Tensor, k_pe: Tensor) -> Tensor:
    shared = k_pe.reshape(len(k_pe), 1, -1).expand(-1, k_nope.shape[1], -1)
    return torch.cat((k_nope, shared), dim=-1)


def _write(
    compressed: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, positions: Tensor | None
) -> None:
    if positions is not None:
        raise NotImplementedError("the cpu backend has Kimi's attention only with no rotation")
    latent.write_cache(compressed, k_pe.flatten(1), cache, slots)


def _write_prefill(
    q: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    compressed: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin_cache: Tensor | None,
) -> Tensor:
    _write(compressed, k_pe, cache, slots, positions)
    return _keys(k_nope, k_pe)


def _write_decode(
    ql_nope: Tensor,
    q_pe: Tensor,
    compressed: Tensor,
    k_pe: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    cos_sin_cache: Tensor | None,
) -> Tensor:
    _write(compressed, k_pe, cache, slots, positions)
    return torch.cat((ql_nope, q_pe), dim=-1)
