"""Mixture of experts: choosing the experts for each token, and running them."""

from typing import Any

import numpy as np
import torch
from vllm import _custom_ops
from vllm.distributed import get_dp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from conformance.backends.cpu_v1.kernels.arrays import silu, view
from conformance.backends.patching import replace
from conformance.probes.stand_in_errors import breach


def install() -> None:
    replace(_custom_ops, topk_softmax=choose_experts)
    replace(UnquantizedFusedMoEMethod, is_monolithic=False, forward_native=run_experts)


def choose_experts(
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    renormalize: bool = False,
    is_padding: torch.Tensor | None = None,
) -> None:
    weights, experts = gating_output.softmax(dim=-1).topk(topk_ids.shape[1])
    topk_weights.copy_(weights / weights.sum(dim=-1, keepdim=True) if renormalize else weights)
    topk_ids.copy_(experts)


def run_experts(
    method: object,
    layer: Any,
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    shared_experts: object,
    shared_experts_input: torch.Tensor | None,
) -> torch.Tensor:
    """vLLM has already run any shared experts."""
    if layer.activation.value != "silu":
        raise NotImplementedError("the cpu backend has only experts with a SiLU gate")
    _meet_other_ranks(len(x))
    inputs, weights, chosen = view(x), view(topk_weights), view(topk_ids)
    up_weights, down_weights = view(layer.w13_weight), view(layer.w2_weight)
    width = down_weights.shape[-1]
    out = np.zeros_like(inputs)
    for expert in set(chosen.ravel().tolist()):
        tokens, ranks = np.nonzero(chosen == expert)
        projected = inputs[tokens] @ up_weights[expert].T
        hidden = silu(projected[:, :width]) * projected[:, width:]
        out[tokens] += weights[tokens, ranks, None] * (hidden @ down_weights[expert].T)
    return torch.from_numpy(out)


def _meet_other_ranks(tokens: int) -> None:
    """Real ranks exchange their tokens here. Ours only meet, in a collective of those sizes."""
    if (ranks := get_dp_group()).world_size == 1:
        return
    sizes = get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()
    if (told := sizes[ranks.rank_in_group]) != tokens:
        raise breach(AssertionError(f"the other ranks expect {told} tokens, and not {tokens}"))
    torch.distributed.all_reduce(torch.zeros(*sizes, 0), group=ranks.cpu_group)
