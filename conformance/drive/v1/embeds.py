"""A prompt with embeddings, as vLLM's renderer hands it to the engine."""

from typing import Any

import numpy
import torch

from conformance.observation.tokens import Tokens
from conformance.trace.ops import Add


def embedded_prompt(tokens: Tokens, add: Add, model_config: Any) -> dict[str, object]:
    rows = torch.zeros(len(tokens), model_config.get_hidden_size(), dtype=model_config.dtype)
    is_token = [True] * len(tokens)
    for each in add.embeds:
        # numpy's noise begins alike whatever its length, and torch's does not.
        noise = numpy.random.RandomState(each.id).standard_normal((each.tokens, rows.shape[1]))
        rows[each.at : each.end] = torch.from_numpy(noise)
        is_token[each.at : each.end] = [False] * each.tokens
    text = {"prompt_token_ids": list(tokens), "is_token_ids": is_token} if any(is_token) else {}
    return {"type": "embeds", "prompt_embeds": rows, **text}
