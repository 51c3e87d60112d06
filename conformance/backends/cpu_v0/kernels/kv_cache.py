"""Writes to the paged KV cache, whose tensors are (blocks, block size, heads, head size)."""

from torch import Tensor


def write_slots(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_dtype: str,
    *_fp8_scales: object,
) -> None:
    if cache_dtype != "auto":
        raise NotImplementedError(f"the cpu backend has no {cache_dtype} KV cache")
    if min(slots.tolist(), default=0) < 0:
        # A negative slot marks padding.
        real = slots >= 0
        key, value, slots = key[real], value[real], slots[real]
    key_cache.view(-1, *key.shape[1:]).index_copy_(0, slots, key)
    value_cache.view(-1, *value.shape[1:]).index_copy_(0, slots, value)


def copy_blocks(key_caches: list[Tensor], value_caches: list[Tensor], pairs: Tensor) -> None:
    for cache in (*key_caches, *value_caches):
        swap_blocks(cache, cache, pairs)


def swap_blocks(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """Each row of `pairs` is a block of `source` and the block of `target` that receives it."""
    target[pairs[:, 1]] = source[pairs[:, 0]]
