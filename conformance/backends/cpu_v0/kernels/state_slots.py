"""How a Mamba kernel reaches the state cache: one slot index for each sequence of the batch."""

import torch
from torch import Tensor

from conformance.probes.stand_in_errors import breach

# vLLM gives this index to a sequence that the kernels must skip.
_PADDING = -1


class StateSlots:
    """A batch's view of the cache. With no indices, sequence `i` has slot `i`."""

    def __init__(self, cache: Tensor, indices: Tensor | None, sequences: int) -> None:
        self._cache = cache
        self._indices = torch.arange(len(cache)) if indices is None else indices.long()
        if len(self._indices) != sequences:
            raise breach(ValueError(f"{len(self._indices)} Mamba slots for {sequences} sequences"))
        self._skipped: Tensor | None = None
        if _PADDING in self._indices.tolist():
            self._skipped = self._indices == _PADDING
            self._indices = self._indices.masked_fill(self._skipped, 0)

    def read(self) -> Tensor:
        return self._cache.index_select(0, self._indices)

    def read_resumed(self, resumes: Tensor | None) -> Tensor:
        """The stored state of the sequences that resume, and zeros for those that start."""
        states = self.read()
        if resumes is None:
            return states.zero_()
        # Mamba-2 also passes flags for the decodes that follow this call's prefills.
        starts = ~resumes[: len(states)]
        return states.masked_fill_(starts.view(len(states), *[1] * (states.dim() - 1)), 0)

    def write(self, states: Tensor) -> None:
        indices = self._indices
        if self._skipped is not None:
            indices, states = indices[~self._skipped], states[~self._skipped]
        self._cache.index_copy_(0, indices, states.to(self._cache.dtype))

    def blank_skipped(self, out: Tensor, bounds: Tensor | None = None) -> Tensor:
        """Zero the tokens of skipped sequences, for which a GPU computes nothing."""
        if self._skipped is not None:
            out[self._skipped.repeat_interleave(1 if bounds is None else bounds.diff())] = 0
        return out
