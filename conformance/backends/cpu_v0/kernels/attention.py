"""FlashAttention's two entry points: causal attention over packed tokens or the paged cache."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    softmax_scale: float,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    **options: object,
) -> Tensor:
    """`q` is (tokens, heads, head size). So are `k` and `v`, or with a block table, the caches."""
    _require_plain_causal(**options)
    if cu_seqlens_k is not None:
        seqused_k = cu_seqlens_k.diff()
    if seqused_k is None:
        raise TypeError("attention needs cu_seqlens_k or seqused_k")
    if out is None:
        out = torch.empty_like(q)

    # Sequences with equally many queries go together, so that one long prompt pads no others.
    by_query_count: dict[int, list[int]] = defaultdict(list)
    for sequence, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        if end > start:
            by_query_count[end - start].append(sequence)

    for query_count, sequences in by_query_count.items():
        group = torch.tensor(sequences)
        lengths = seqused_k[group]
        if block_table is not None:
            keys, values = _read_blocks(k, v, block_table[group], lengths)
        elif cu_seqlens_k is not None:
            tokens = cu_seqlens_k[group, None] + torch.arange(int(lengths.max()))
            tokens.clamp_(max=len(k) - 1)
            keys, values = k[tokens], v[tokens]
        else:
            raise TypeError("attention needs cu_seqlens_k or block_table")
        rows = cu_seqlens_q[group, None] + torch.arange(query_count)
        out[rows] = _attend(q[rows], keys, values, lengths, softmax_scale)
    return out


def with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    block_table: Tensor,
    cache_seqlens: Tensor,
    softmax_scale: float,
    out: Tensor | None = None,
    **options: object,
) -> Tensor:
    """`q` is (sequences, queries, heads, head size)."""
    _require_plain_causal(**options)
    keys, values = _read_blocks(k_cache, v_cache, block_table, cache_seqlens)
    result = _attend(q, keys, values, cache_seqlens, softmax_scale)
    return result if out is None else out.copy_(result)


def _require_plain_causal(
    causal: object = False,
    window_size: object = None,
    alibi_slopes: object = None,
    softcap: object = 0,
    **_tuning: object,
) -> None:
    windowed = isinstance(window_size, Sequence) and window_size[0] >= 0
    if not causal or windowed or alibi_slopes is not None or softcap:
        raise NotImplementedError(
            "the cpu backend has causal attention only, with no window, ALiBi or soft cap"
        )


def _read_blocks(
    key_cache: Tensor, value_cache: Tensor, block_table: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    needed = -(-max(lengths.tolist()) // key_cache.shape[1])
    blocks = block_table.narrow(1, 0, needed).flatten()
    shape = (len(block_table), -1, *key_cache.shape[2:])
    return (
        key_cache.index_select(0, blocks).view(shape),
        value_cache.index_select(0, blocks).view(shape),
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """All are (sequences, tokens, heads, head size). Queries are each sequence's last tokens."""
    heads_per_key = q.shape[2] // k.shape[2]
    if heads_per_key > 1:
        k, v = k.repeat_interleave(heads_per_key, 2), v.repeat_interleave(heads_per_key, 2)
    own_position = lengths.view(-1, 1, 1, 1) + torch.arange(-q.shape[1], 0).view(-1, 1)
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).mul_(scale)
    scores.masked_fill_(torch.arange(k.shape[1]) > own_position, -torch.inf)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)
