"""Routing tokens to experts, and running the experts."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def topk_softmax(weights: Tensor, experts: Tensor, _source_rows: Tensor, logits: Tensor) -> None:
    best = logits.softmax(-1).topk(weights.shape[-1])
    weights.copy_(best.values)
    experts.copy_(best.indices)


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    **_quantisation_and_tuning: object,
) -> Tensor:
    """Every expert sees every token, weighted by zero unless chosen: with few, that is fastest."""
    if activation != "silu":
        raise NotImplementedError(f"the cpu backend has no experts with {activation} activation")
    shares = topk_weights.new_zeros(len(hidden_states), len(w1))
    shares.scatter_(1, topk_ids.long(), topk_weights)
    out = torch.zeros_like(hidden_states)
    for expert in range(len(w1)):
        gate, up = linear(hidden_states, w1[expert]).chunk(2, dim=-1)
        out.addcmul_(linear(silu(gate) * up, w2[expert]), shares[:, expert, None])
    return hidden_states.copy_(out) if inplace else out
