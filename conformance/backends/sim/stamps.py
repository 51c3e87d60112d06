"""Marks in the caches' memory, which show whether a connector copies every layer of a block.

The shadow memory follows whole blocks. But one block is a page in each layer, and a sparse model's
indexer has pages of another size than its attention. All get the same mark, at both their ends.
"""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import torch

from conformance.probes.stand_in_errors import breach


class Stamps:
    """For an engine with one cache group, since the layers of several groups share memory."""

    def __init__(self, caches: Mapping[str, torch.Tensor], block_size: int) -> None:
        self._block_size = block_size
        self._ends = [
            (layer, cache.view(torch.uint8)[(slice(None), *[end] * (cache.dim() - 1))].numpy())
            for layer, cache in caches.items()
            for end in (0, -1)
        ]

    def follow(self, decision: Any) -> None:
        for new in decision.scheduled_new_reqs:
            (table,), resumed = new.block_ids, -(-new.num_computed_tokens // self._block_size)
            self._compare(table[:resumed])
            self._stamp(new.req_id, table[resumed:])
        cached = decision.scheduled_cached_reqs
        for name, tables in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self._stamp(name, tables[0] if tables else [])

    def _stamp(self, name: str, blocks: list[int]) -> None:
        for _, end in self._ends if blocks else ():
            end[blocks] = 1 + crc32(name.encode()) % 255

    def _compare(self, blocks: list[int]) -> None:
        (first, expected), *others = self._ends
        for layer, end in others if blocks else ():
            if (end[blocks] != expected[blocks]).any():
                raise breach(AssertionError(f"a block has other tokens in {layer} than in {first}"))
