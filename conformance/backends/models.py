"""The presets: a tiny config for each model family, with nothing to download."""

import json
from collections.abc import Collection
from pathlib import Path

from conformance.trace.model import PRESETS

_FOLDER = Path(__file__).with_name("presets")


def presets_among(architectures: Collection[str]) -> tuple[str, ...]:
    return tuple(
        name
        for name in PRESETS
        if json.loads((_FOLDER / name / "config.json").read_text())["architectures"][0]
        in architectures
    )


def engine_args(model: str) -> dict[str, object]:
    shared: dict[str, object] = {"skip_tokenizer_init": True, "disable_log_stats": True}
    if model in PRESETS:
        return {
            **shared,
            "model": str(_FOLDER / model),
            "load_format": "dummy",
            "max_model_len": 512,
        }
    return {**shared, "model": model}
