"""A prompt with embeddings, as vLLM's renderer hands it to the engine."""

from functools import lru_cache
from typing import Any

import numpy
import torch

from conformance.observation.tokens import Tokens
from conformance.trace.ops import Add


@lru_cache(maxsize=64)
def _noise(seed: int, rows: int, width: int) -> Any:
    """numpy's begins alike whatever its length, and torch's does not."""
    return torch.from_numpy(numpy.random.RandomState(seed).standard_normal((rows, width)))


def embedded_prompt(tokens: Tokens, add: Add, model_config: Any) -> dict[str, object]:
    rows = torch.zeros(len(tokens), model_config.get_hidden_size(), dtype=model_config.dtype)
    is_token = [True] * len(tokens)
    for each in add.embeds:
        rows[each.at : each.end] = _noise(each.id, each.tokens, rows.shape[1])
        is_token[each.at : each.end] = [False] * each.tokens
    text = {"prompt_token_ids": list(tokens), "is_token_ids": is_token} if any(is_token) else {}
    return {"type": "embeds", "prompt_embeds": rows, **text}
