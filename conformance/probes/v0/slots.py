"""Read V0's Mamba slots, which the model itself or a cache manager inside it hands out."""

from typing import Any

import torch

from conformance.errors import EngineError
from conformance.observation.snapshot import Pool
from conformance.probes.hooks import first_of


class MambaSlots:
    def __init__(self, model: Any) -> None:
        cache = getattr(model, first_of(model, "mamba_cache"))
        if not cache:
            raise EngineError("cannot observe this vLLM: its Mamba cache is not made at start-up")
        owner = model if isinstance(cache, tuple) else cache
        table = first_of(owner, "mamba_cache_indices_mapping", "cache_indices_mapping")
        self._holders: dict[str, dict[int, int]] = getattr(owner, table)
        self._tensors = getattr(owner, first_of(owner, "mamba_cache", "_mamba_cache"))
        # Some releases keep no free list: they search the table for a gap.
        way = first_of(owner, "free_cache_indices", "_first_free_index_in_mamba_cache")
        self._free = owner.free_cache_indices if way == "free_cache_indices" else None
        self.capacity = int(self._tensors[0].shape[1])

    def reset(self) -> None:
        self._holders.clear()
        if self._free is not None:
            self._free[:] = range(self.capacity)
        with torch.inference_mode():
            for tensor in self._tensors:
                tensor.zero_()

    def pool(self) -> Pool:
        return Pool(
            "Mamba slots",
            "the Mamba cache",
            self.capacity,
            None if self._free is None else tuple(self._free),
            ({name: tuple(slots.values()) for name, slots in self._holders.items()},),
            on_worker=True,
            keeps_preempted=True,
        )
