"""A prompt for a model with cross-attention, as vLLM's renderer hands it to the engine."""

from typing import Any
from zlib import crc32

import torch
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from conformance.observation.tokens import Tokens


def with_clip(prompt: dict[str, object], tokens: Tokens, config: Any) -> dict[str, object]:
    """Such a model takes no request without one. Equal prompts have the same clip."""
    length, field = config.max_source_positions, MultiModalFieldConfig.batched("audio")
    values = {"input_features": torch.zeros(1, config.num_mel_bins, 2 * length)}
    clip = {
        "type": "multimodal",
        "mm_kwargs": MultiModalKwargsItems.from_hf_inputs(values, {"input_features": field}),
        "mm_hashes": {"audio": [f"clip-{crc32(repr(tokens).encode())}"]},
        "mm_placeholders": {"audio": [PlaceholderRange(0, length)]},
    }
    of_encoder = {"type": "token", "prompt_token_ids": [0] * length}
    return {"type": "enc_dec", "encoder_prompt": of_encoder, "decoder_prompt": prompt | clip}
