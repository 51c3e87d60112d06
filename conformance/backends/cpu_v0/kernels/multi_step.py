"""The kernel that turns one decode step's inputs into the next one's, without the scheduler."""

from torch import Tensor


def advance_step(
    _padded_batch: int,
    batch: int,
    block_size: int,
    input_tokens: Tensor,
    sampled_tokens: Tensor,
    positions: Tensor,
    lengths: Tensor,
    slots: Tensor,
    block_tables: Tensor,
) -> None:
    position = lengths[:batch].long()
    block = block_tables[:batch].gather(1, (position // block_size)[:, None])[:, 0]
    input_tokens[:batch] = sampled_tokens[:batch, 0]
    positions[:batch] = position
    slots[:batch] = block * block_size + position % block_size
    lengths[:batch] += 1
