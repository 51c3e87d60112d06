"""Latent attention (MLA) over the paged cache, under vLLM's Triton backend for it.

The split of a batch into decodes and prefills, and of a prefill's context into chunks, is vLLM's.
"""

from typing import Any

import numpy as np
import torch
from vllm import _custom_ops
from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.attention.backends.mla.prefill import cpu_sdpa
from vllm.v1.attention.ops import triton_merge_attn_states

from conformance.backends.cpu_v1.kernels.arrays import view
from conformance.backends.cpu_v1.kernels.attention import SmallBlocks
from conformance.backends.patching import replace


class _SmallWorkspace(triton_mla.TritonMLABackend.get_builder_cls()):  # type: ignore[misc]
    @classmethod
    def determine_chunked_prefill_workspace_size(cls, vllm_config: Any) -> int:
        """A deployment's contexts outgrow it, and are taken in chunks. So must our short ones."""
        small = vllm_config.scheduler_config.max_num_seqs * vllm_config.cache_config.block_size
        return int(min(small, super().determine_chunked_prefill_workspace_size(vllm_config)))


class LatentBackend(SmallBlocks, triton_mla.TritonMLABackend):
    @staticmethod
    def get_builder_cls() -> type:
        return _SmallWorkspace


class PrefillBackend(cpu_sdpa.CPUSDPAMLAPrefillBackend):
    def run_prefill_context_chunk(
        self, *args: object, out: torch.Tensor | None = None, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM's own, in plain torch. It says that it fills `out`, as those for a GPU do."""
        result, totals = super().run_prefill_context_chunk(*args, **kwargs)
        return result if out is None else out.copy_(result), totals


def install() -> None:
    replace(_custom_ops, concat_and_cache_mla=write_cache, gather_and_maybe_dequant_cache=gather)
    replace(triton_mla, decode_attention_fwd=decode)
    replace(triton_merge_attn_states, merge_attn_states=merge)


def write_cache(
    latent: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    **quantization: object,
) -> None:
    """The cache is (block, offset, channel). A negative slot is padding."""
    if cache.dtype != latent.dtype:
        raise NotImplementedError("the cpu backend has no quantized cache for latent attention")
    slots = view(slot_mapping)
    (tokens,) = np.nonzero(slots >= 0)
    rows = np.concatenate((view(latent)[tokens], view(rotary)[tokens]), axis=-1)
    view(cache)[np.divmod(slots[tokens], cache.shape[1])] = rows


def gather(
    *,
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    token_to_seq: torch.Tensor,
    num_tokens: int,
    seq_starts: torch.Tensor,
    **quantization: object,
) -> None:
    """One chunk of the context of several prefills, end to end."""
    rows = view(token_to_seq)[:num_tokens]
    positions = np.arange(num_tokens) - view(cu_seq_lens)[rows] + view(seq_starts)[rows]
    columns, offsets = np.divmod(positions, src_cache.shape[1])
    view(dst)[:num_tokens] = view(src_cache)[view(block_table)[rows, columns], offsets]


def decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    workspace: torch.Tensor,
    splits: int,
    scale: float,
    block_size: int,
    sliding_window: int | None = None,
    **gpu_tuning: object,
) -> None:
    """Each row is one token, and all its heads share one key."""
    queries, keys, values, tables, result = map(view, (q, k, v, block_table, out))
    for row, length in enumerate(seq_lens.tolist()):
        positions = np.arange(max(0, length - (sliding_window or length)), length)
        places = tables[row, positions // block_size], positions % block_size, 0
        scores = queries[row] @ keys[places].T * scale
        totals = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        result[row], view(lse)[row] = np.exp(scores - totals) @ values[places], totals[:, 0]


def merge(
    output: torch.Tensor,
    prefix_output: torch.Tensor,
    prefix_lse: torch.Tensor,
    suffix_output: torch.Tensor,
    suffix_lse: torch.Tensor,
    output_lse: torch.Tensor | None = None,
    tokens_with_context: int | None = None,
    output_scale: None = None,
) -> None:
    """Attention over two runs of keys, each weighed by its share of the whole."""
    prefix_lse = prefix_lse.clone()
    prefix_lse[:, len(output) if tokens_with_context is None else tokens_with_context :] = -np.inf
    total = torch.logaddexp(prefix_lse, suffix_lse)
    share = (prefix_lse - total).exp().T[..., None]
    # A part with no keys has left its rows unwritten.
    output.copy_(torch.where(share > 0, share * prefix_output, 0) + (1 - share) * suffix_output)
    if output_lse is not None:
        output_lse.copy_(total)
