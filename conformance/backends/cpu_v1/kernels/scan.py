"""The state-space recurrence of Mamba and Mamba-2, one token at a time.

Arrays are (token, head, channel, state size), with a length of 1 where a value is shared.
Parameters keep vLLM's names, since it passes them by keyword.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from vllm.model_executor.layers.mamba.ops import mamba_ssm, ssd_combined
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from conformance.backends.cpu_v1.kernels.arrays import Array, silu, softplus, view
from conformance.backends.patching import replace
from conformance.probes.names import has
from conformance.probes.stand_in_errors import breach


def install() -> None:
    replace(mamba_ssm, selective_state_update=decode)
    replace(ssd_combined, _mamba_chunk_scan_combined_fwd=mamba2_prefill)
    if has("model_executor.layers.mamba.mamba_mixer"):
        replace(mamba_ssm, selective_scan_fn=mamba1_prefill)


@dataclass
class _Recurrence:
    """`state = decay * state + drive`, read out through C, for a batch of tokens."""

    x: Array
    decay: Array
    drive: Array
    readout: Array
    states: Array

    @classmethod
    def of(cls, x: Array, dt: Array, a: Array, b: Array, c: Array) -> "_Recurrence":
        heads_per_group = x.shape[1] // b.shape[1]
        b, c = (groups.repeat(heads_per_group, axis=1)[:, :, None, :] for groups in (b, c))
        drive = (dt * x)[..., None] * b
        return cls(x, np.exp(dt[..., None] * a), drive, c, np.zeros_like(drive))

    def advance(self, state: Array, start: int, end: int) -> Array:
        for token in range(start, end):
            state = self.states[token] = self.decay[token] * state + self.drive[token]
        return state

    def output(self, skip: Array, gate: torch.Tensor | None) -> Array:
        y: Array = (self.states * self.readout).sum(axis=-1) + self.x * skip
        return y if gate is None else y * silu(view(gate).reshape(y.shape))


def _time_step(dt: Array, bias: Array, apply_softplus: bool) -> Array:
    return softplus(dt + bias) if apply_softplus else dt + bias


def mamba1_prefill(
    u: torch.Tensor,
    ssm_states: torch.Tensor,
    delta: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor,
    z: torch.Tensor,
    delta_bias: torch.Tensor,
    *,
    delta_softplus: bool,
    cache_indices: torch.Tensor,
    has_initial_state: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_chunk_seqlen: torch.Tensor | None,
    last_chunk_indices: torch.Tensor | None,
) -> torch.Tensor:
    """Inputs and output have the token last. The chunks only divide a GPU's work."""
    x, dt, b, c = (view(tensor).T[:, None] for tensor in (u, delta, B, C))
    scan = _Recurrence.of(x, _time_step(dt, view(delta_bias), delta_softplus), view(A), b, c)
    cache, blocks, resumes = view(ssm_states), cache_indices.tolist(), has_initial_state.tolist()
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        if blocks[row] != NULL_BLOCK_ID:
            state = cache[blocks[row]]
            state[:] = scan.advance(state if resumes[row] else np.zeros_like(state), start, end)
    return torch.from_numpy(scan.output(view(D), z.T)[:, 0].T)


def mamba2_prefill(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    out: torch.Tensor,
    *,
    D: torch.Tensor,
    z: torch.Tensor | None,
    dt_bias: torch.Tensor,
    initial_states: torch.Tensor | None,
    return_intermediate_states: bool,
    seq_idx: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_chunk_seqlens: torch.Tensor,
    last_chunk_indices: torch.Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    state_dtype: torch.dtype,
    final_states_out: torch.Tensor | None,
    final_state_indices: torch.Tensor | None,
) -> torch.Tensor:
    """Return the state after each chunk or each request; vLLM's caller stores it in the cache.

    Requests are told apart by vLLM's chunk tables, as on a GPU, and not by `cu_seqlens`.
    """
    step = _time_step(view(dt), view(dt_bias), dt_softplus).clip(*dt_limit)
    scan = _Recurrence.of(view(x), step[..., None], view(A)[:, None, None], view(B), view(C))
    requests = seq_idx.tolist()
    state = blank = np.zeros_like(scan.drive[0])
    after_chunk = []
    for chunk, (start, end) in enumerate(pairwise(cu_chunk_seqlens.tolist())):
        if end - start > chunk_size:
            too_long = f"chunk {chunk} has {end - start} tokens; the limit is {chunk_size}"
            raise breach(ValueError(too_long))
        if chunk == 0 or requests[chunk] != requests[chunk - 1]:
            state = blank if initial_states is None else view(initial_states)[requests[chunk]]
        state = scan.advance(state, start, end)
        after_chunk.append(state)
    view(out)[:] = scan.output(view(D).reshape(len(A), -1), z)
    states = torch.from_numpy(np.stack(after_chunk)).to(state_dtype)
    return states if return_intermediate_states else states[last_chunk_indices]


def decode(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    *,
    D: torch.Tensor,
    z: torch.Tensor | None,
    dt_bias: torch.Tensor,
    dt_softplus: bool,
    state_batch_indices: torch.Tensor,
    dst_state_batch_indices: torch.Tensor,
    null_block_id: int,
    out: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    **gpu_tuning: object,
) -> None:
    """One token per request; with drafts several, and a block for the state after each."""
    cache, inputs, steps, b, c = map(view, (state, x, dt, B, C))
    if inputs.ndim == 2:  # Mamba-1 has no heads.
        cache, inputs, steps, b, c = (array[:, None] for array in (cache, inputs, steps, b, c))
    scan = _Recurrence.of(inputs, _time_step(steps, view(dt_bias), dt_softplus), view(A), b, c)
    rows = len(state_batch_indices)
    sources = view(state_batch_indices).reshape(rows, -1).tolist()
    targets = view(dst_state_batch_indices).reshape(rows, -1).tolist()
    bounds = range(len(inputs) + 1) if cu_seqlens is None else cu_seqlens.tolist()
    accepted = None if num_accepted_tokens is None else num_accepted_tokens.tolist()
    for row, (start, end) in enumerate(pairwise(bounds)):
        source = sources[row][0 if accepted is None else max(accepted[row] - 1, 0)]
        if source == null_block_id or start == end:
            continue
        last = scan.advance(cache[source], start, end)
        if accepted is None:
            cache[targets[row][0]] = last
            continue
        for target, after_token in zip(targets[row], scan.states[start:end], strict=False):
            if target != null_block_id:
                cache[target] = after_token
    view(out)[:] = scan.output(view(D), z).reshape(out.shape)
