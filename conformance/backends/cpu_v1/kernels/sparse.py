"""Sparse latent attention, under the one backend of vLLM's for it that needs no CUDA library.

The batches of the indexer and of attention, and the way from a position to a row, are vLLM's. Our
indexer picks the latest tokens that its cache has marked as written. A real one picks by score, and
rounding would then decide near ties, so that a request could differ from itself.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonMetadataBuilder
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla import indexer, xpu_mla_sparse

from conformance.backends.cpu_v1.kernels.arrays import Array, view
from conformance.backends.cpu_v1.kernels.attention import SmallBlocks
from conformance.backends.patching import replace


class _AsOnCuda(xpu_mla_sparse.XPUMLASparseMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)


class SparseBackend(SmallBlocks, xpu_mla_sparse.XPUMLASparseBackend):
    @staticmethod
    def get_builder_cls() -> type:
        """Before 0.36.0 it has a builder of its own, which takes no whole graphs."""
        own: type = xpu_mla_sparse.XPUMLASparseMetadataBuilder
        return _AsOnCuda if issubclass(own, SparseMLACommonMetadataBuilder) else own


def install() -> None:
    replace(xpu_mla_sparse, triton_bf16_mla_sparse_interface=attend)
    # CUDA's backends take a quantized cache, and `sim` needs only its size.
    replace(xpu_mla_sparse, is_quantized_kv_cache=lambda _: False)
    replace(SparseAttnIndexer, forward_native=pick)
    replace(deepseek_v2, per_token_group_quant_fp8=lambda q, *_, **__: (q, q.new_ones(len(q))))
    # A deployment's prompts outgrow this, and are scored in chunks. So must our short ones.
    replace(envs, VLLM_SPARSE_INDEXER_MAX_LOGITS_MB=Fraction(1, 256))
    any_size = staticmethod(SmallBlocks.get_supported_kernel_block_sizes)
    replace(indexer.DeepseekV32IndexerBackend, get_supported_kernel_block_sizes=any_size)


def pick(layer: Any, hidden_states: torch.Tensor, *scored_by: object) -> torch.Tensor:
    """For each token, the positions that it attends to, and then -1."""
    picks: torch.Tensor = layer.topk_indices_buffer
    batch = get_forward_context().attn_metadata[layer.k_cache.prefix]
    cache, slots = view(layer.k_cache.kv_cache), view(batch.slot_mapping)
    cache[np.divmod(slots[slots >= 0], cache.shape[1])] = 1
    (rows := view(picks))[: len(hidden_states)] = -1
    for token, table, length in _contexts(batch):
        columns, offsets = np.divmod(np.arange(length), cache.shape[1])
        written = cache[table[columns], offsets].all(axis=-1).nonzero()[0][-layer.topk_tokens :]
        rows[token, : len(written)] = written
    return picks


def _contexts(batch: Any) -> Iterator[tuple[int, Array, int]]:
    """Each token, with its request's blocks and how far it may look."""
    if batch.num_decodes:
        decode = batch.decode
        tables = view(decode.block_table)
        lengths = view(decode.seq_lens).reshape(len(decode.seq_lens), -1)
        places = ((row, at) for row, n in enumerate(decode.decode_lens.tolist()) for at in range(n))
        for token, (row, at) in enumerate(places):
            yield token, tables[row], lengths[row, at]
    for chunk in batch.prefill.chunks if batch.prefill else ():
        starts, ends = view(chunk.cu_seqlen_ks), view(chunk.cu_seqlen_ke)
        requests = view(chunk.cu_seq_lens).searchsorted(starts, side="right") - 1
        tokens = range(chunk.token_start, chunk.token_end)
        yield from zip(tokens, view(chunk.block_table)[requests], ends - starts, strict=True)


def attend(
    q: torch.Tensor, rows: torch.Tensor, picks: torch.Tensor, sm_scale: float, d_v: int = 512
) -> tuple[torch.Tensor, None, None]:
    """All the heads of a token share its rows of the cache."""
    queries, cache = view(q), view(rows)[:, 0]
    out = np.zeros((*queries.shape[:2], d_v), queries.dtype)
    for token, picked in enumerate(view(picks)[:, 0]):
        if len(keys := cache[picked[picked >= 0]]):
            scores = queries[token] @ keys.T * sm_scale
            totals = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
            out[token] = np.exp(scores - totals) @ keys[:, :d_v]
    return torch.from_numpy(out), None, None
