"""What a model's floating-point type lets a comparison of logprobs tell."""

from typing import Any

# At least four times the greatest error measured against float32: 0.019 in float16, 0.14 in
# bfloat16.
TOLERANCES = {"torch.float32": 0.005, "torch.float16": 0.08, "torch.bfloat16": 0.6}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def tolerance_for(dtype: object) -> float:
    """How far a logprob may move with the shape of the batch."""
    return TOLERANCES[str(dtype)]


def is_steady(model_config: Any) -> bool:
    """In half precision, rounding may send a token to other experts, which no tolerance covers."""
    config = model_config.hf_text_config
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    counts = (getattr(config, name, None) for name in _EXPERT_COUNTS)
    takes_all = all(count in (None, 0, chosen) for count in counts)
    return takes_all or str(model_config.dtype) == "torch.float32"
