"""Causal attention over the paged cache, under vLLM's Triton attention backend."""

from itertools import pairwise

import numpy as np
import torch
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import triton_attn

from conformance.backends.cpu_v1.kernels.arrays import view
from conformance.backends.patching import replace


class SmallBlocks:
    """Takes blocks of any size: small ones reach block boundaries in few steps."""

    supported_kv_cache_dtypes = ("auto",)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return True


class SmallBlockBackend(SmallBlocks, triton_attn.TritonAttentionBackend):
    pass


def install() -> None:
    replace(triton_attn, triton_reshape_and_cache_flash=write_cache, unified_attention=attend)


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    """The caches are (block, offset, head, channel). A negative slot is padding."""
    if kv_cache_dtype != "auto":
        raise NotImplementedError(f"the cpu backend has no {kv_cache_dtype} attention cache")
    slots = view(slot_mapping)
    (tokens,) = np.nonzero(slots >= 0)
    places = np.divmod(slots[tokens], key_cache.shape[1])
    view(key_cache)[places] = view(key)[tokens]
    view(value_cache)[places] = view(value)[tokens]


def attend(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    **gpu_tuning: object,
) -> None:
    """Every key and value comes from the cache, this step's own included."""
    if not causal or softcap or alibi_slopes is not None or sinks is not None:
        raise NotImplementedError("the cpu backend has only plain causal attention")
    queries, keys, values, tables, result = map(view, (q, k, v, block_table, out))
    _, block_size, kv_heads, head_size = keys.shape
    lengths = seqused_k.tolist()
    for row, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        # A graph is captured with lengths shorter than its queries. A device computes nonsense.
        if start == end or lengths[row] < end - start:
            result[start:end] = 0
            continue
        earlier = window_size[0] if window_size[0] >= 0 else lengths[row]
        # The blocks before the window may be another request's by now.
        positions = np.arange(max(0, lengths[row] - (end - start) - earlier), lengths[row])
        places = tables[row, positions // block_size], positions % block_size
        # (KV head, query head that shares it, token, channel)
        query = queries[start:end].reshape(end - start, kv_heads, -1, head_size)
        scores = query.transpose(1, 2, 0, 3) @ keys[places].transpose(1, 2, 0)[:, None]
        scores *= softmax_scale
        if end - start > 1:
            distances = positions[start - end :, None] - positions
            scores[..., (distances < 0) | (distances > earlier)] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        mixed = weights @ values[places].transpose(1, 0, 2)[:, None]
        result[start:end] = mixed.transpose(2, 0, 1, 3).reshape(end - start, -1, head_size)
