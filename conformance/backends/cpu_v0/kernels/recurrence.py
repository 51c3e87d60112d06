"""The arithmetic of a Mamba layer over packed sequences, with no knowledge of cache slots.

Tokens come first in every tensor. `bounds` holds each sequence's first token, then the total.
"""

import torch
from torch import Tensor


def convolve_one(x: Tensor, history: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One token per sequence. `history` is (sequences, channels, earlier inputs); so is the new."""
    extended = torch.cat((history, x.unsqueeze(-1)), dim=-1)
    return (extended[..., -weight.shape[1] :] * weight).sum(-1), extended[..., 1:]


def convolve(x: Tensor, history: Tensor, weight: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The causal depthwise convolution of `x`, and each sequence's history after it."""
    sequences, channels, kept = history.shape
    if len(x) == sequences:
        return convolve_one(x, history, weight)
    # Lay every sequence out behind its own history, so that no window spans two of them.
    lengths = bounds.diff()
    gaps = torch.arange(sequences) * kept
    history_rows = (bounds[:-1] + gaps)[:, None] + torch.arange(kept)
    token_rows = torch.arange(len(x)) + gaps.repeat_interleave(lengths) + kept
    line = x.new_empty(len(x) + sequences * kept, channels)
    line[history_rows] = history.transpose(1, 2)
    line[token_rows] = x
    width = weight.shape[1]
    windows = line.unfold(0, width, 1)[token_rows - (width - 1)]
    return (windows * weight).sum(-1), line[history_rows + lengths[:, None]].transpose(1, 2)


def scan(decay: Tensor, drive: Tensor, initial: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Solve `state = decay * state + drive`: the state after each token, and after each sequence.

    Each round doubles how far back a token has looked, so the rounds are logarithmic in the
    longest sequence. `decay` and `drive` are overwritten.
    """
    if len(drive) == len(initial):
        drive.addcmul_(decay, initial)
        return drive, drive
    first = bounds[:-1].long()
    drive[first] += decay[first] * initial
    # Nothing passes from one sequence into the next.
    decay[first] = 0
    reach, longest = 1, int(bounds.diff().max())
    while reach < longest:
        drive[reach:] += decay[reach:] * drive[:-reach]
        decay[reach:] = decay[reach:] * decay[:-reach]
        reach *= 2
    return drive, drive[bounds[1:] - 1]
