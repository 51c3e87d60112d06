"""A prompt with images, as vLLM's renderer hands it to the engine."""

from typing import Any

import torch
from vllm.multimodal.inputs import (
    MultiModalFieldConfig,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from conformance.observation.facts import Image

# Of the preset: a token is two by two patches, each of three colours, two frames and four pixels.
_SIDE, _VALUES_IN_A_PATCH = 2, 24


def prompt_fields(images: tuple[Image, ...]) -> dict[str, object]:
    return {
        "type": "multimodal",
        "mm_kwargs": MultiModalKwargsItems({"image": list(map(_pixels, images))}),
        "mm_hashes": {"image": [image.name for image in images]},
        "mm_placeholders": {"image": [PlaceholderRange(each.at, each.tokens) for each in images]},
    }


def _pixels(image: Image) -> Any:
    """One row of tokens, of noise that follows from the image's ID."""
    patches, noise = _SIDE * _SIDE * image.tokens, torch.Generator().manual_seed(image.id)
    values = {
        "pixel_values": torch.randn(patches, _VALUES_IN_A_PATCH, generator=noise),
        "image_grid_thw": torch.tensor([[1, _SIDE, _SIDE * image.tokens]]),
    }
    fields = {
        "pixel_values": MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([patches])),
        "image_grid_thw": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
    }
    return MultiModalKwargsItems.from_hf_inputs(values, fields)["image"][0]
