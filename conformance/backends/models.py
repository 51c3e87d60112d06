"""The presets: a tiny config for each model family, with nothing to download."""

import json
from collections.abc import Collection
from pathlib import Path

from conformance.trace.model import (
    MIXED_TOKENIZER,
    PRESETS,
    PRESETS_WITH_IMAGES,
    WITH_AUDIO,
    WITH_OUR_TEMPLATE,
    takes_eagle_head,
)

_FOLDER = Path(__file__).with_name("presets")
LATENT_ATTENTION = "Platform.get_mla_prefill_backend_cls"  # the name that our stand-ins take
# vLLM drops the last block of a hit only in a head's own group, so one head has a sliding window.
# Beside an indexer's pages, those of that head also cannot be given one size.
_OWN_HEADS = dict.fromkeys(("gemma4", "deepseek-v3.2"), "eagle-window")


def presets_among(architectures: Collection[str]) -> tuple[str, ...]:
    return tuple(
        name
        for name in PRESETS
        if json.loads((_FOLDER / name / "config.json").read_text())["architectures"][0]
        in architectures
    )


def with_drafter(model: str, speculation: dict[str, object]) -> dict[str, object]:
    """A copy, since vLLM writes into it."""
    folder = _FOLDER / _OWN_HEADS.get(model, "eagle")
    head = {"model": str(folder)} if takes_eagle_head(model, speculation) else {}
    return speculation | head


def tokenizer_named(model: str, name: object) -> object:
    return (
        str(_FOLDER / "mixed-tokenizer") if model in PRESETS and name == MIXED_TOKENIZER else name
    )


def engine_args(model: str, with_tokenizer: bool = False) -> dict[str, object]:
    shared: dict[str, object] = {"skip_tokenizer_init": True, "disable_log_stats": True}
    if model not in PRESETS:
        return {**shared, "model": model}
    preset = {**shared, "model": str(_FOLDER / model), "load_format": "dummy", "max_model_len": 512}
    if model in PRESETS_WITH_IMAGES:
        # A processor of images needs a tokenizer. A video would set the least size of the cache.
        preset["limit_mm_per_prompt"], with_tokenizer = {"video": 0}, True
    if with_tokenizer or model == WITH_AUDIO:
        preset |= {"skip_tokenizer_init": False, "tokenizer": str(_FOLDER / "tokenizer")}
    return preset | WITH_OUR_TEMPLATE.get(model, {})
