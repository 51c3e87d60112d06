"""A prompt with images: as vLLM's renderer hands it to the engine, or through that renderer."""

from typing import Any

import numpy
import PIL.Image
import torch
from vllm.multimodal.inputs import (
    MultiModalFieldConfig,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from conformance.drive.setup import Setup
from conformance.observation.facts import Image
from conformance.observation.tokens import IMAGE_TOKEN, Tokens
from conformance.trace.ops import Add

# Of the preset: a token is two by two patches, each of three colours, two frames and four pixels.
_SIDE, _VALUES_IN_A_PATCH = 2, 24
_PIXELS_IN_A_SIDE = 4  # of a token
ANY_SIZE = {"size": {"shortest_edge": _PIXELS_IN_A_SIDE**2, "longest_edge": 1 << 24}}
RENDERING = "mm_processor_cache_gb"  # an engine with this setting renders its images


def renders(setup: Setup) -> bool:
    return setup.front == "http" or RENDERING in setup.settings


def unrendered(tokens: Tokens, add: Add) -> dict[str, object]:
    """One token holds each image's place."""
    short = list(tokens)
    for image in reversed(add.images):
        short[image.at : image.end] = [IMAGE_TOKEN]
    prompt: dict[str, object] = {"prompt_token_ids": short}
    if add.images:
        prompt["multi_modal_data"] = {"image": list(map(picture_of, add.images))}
        prompt["multi_modal_uuids"] = {"image": list(map(name_of, add.images))}
        prompt["mm_processor_kwargs"] = ANY_SIZE
    return prompt | {"cache_salt": str(add.salt)} if add.salt else prompt


def name_of(image: Image) -> str | None:
    """An image with an odd ID is named by its client."""
    return image.name if image.id % 2 else None


def picture_of(image: Image) -> Any:
    shape = (_PIXELS_IN_A_SIDE, _PIXELS_IN_A_SIDE * image.tokens, 3)
    return PIL.Image.fromarray(numpy.random.RandomState(image.id).randint(0, 256, shape, "uint8"))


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
