"""A model with no weights, made small enough for a CPU: one layer of each kind.

Its caches keep their shapes. What is cut is what no cache depends on.
"""

import json
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from conformance.trace.model import PRESETS

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok")
_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id")
_AT_MOST = {"vocab_size": 256, **dict.fromkeys(_EXPERTS, 2), "n_group": 1, "topk_group": 1}
_WIDEST_MLP = 64


def lacks_weights(model: str) -> bool:
    """A folder's path is absolute, and no other model's name is."""
    if Path(model).is_absolute():
        return _WEIGHTS.isdisjoint(path.suffix for path in Path(model).rglob("*"))
    if model in PRESETS:
        return False
    from vllm.transformers_utils.repo_utils import list_repo_files

    # With the hub switched off there is no list, and the weights may be in its cache.
    files = list_repo_files(model)
    return bool(files) and _WEIGHTS.isdisjoint(Path(name).suffix for name in files)


@cache
def scaled_copy(model: str) -> str:
    """A folder that goes when the engine server does."""
    from vllm.transformers_utils.config import get_config

    if not Path(model).is_absolute():
        model = import_module("huggingface_hub").snapshot_download(model, allow_patterns="*.json")
    config = json.loads((Path(model) / "config.json").read_bytes())
    config.pop("quantization_config", None)
    text = config.get("text_config", config)
    # A config may leave these to its class, which works them out from the number of layers.
    if kinds := getattr(get_config(model, False).get_text_config(), "layer_types", None):
        text.setdefault("layer_types", list(kinds))
    text.update(scaled(text))
    copy = Path(tempfile.mkdtemp())
    for path in Path(model).iterdir():
        if path.name != "config.json":
            (copy / path.name).symlink_to(path)
    (copy / "config.json").write_text(json.dumps(config))
    return str(copy)


def scaled(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that change."""
    changes = _one_layer_of_each_kind(config)
    for name, value in config.items():
        if name in _TOKENS:
            changes[name] = _TOKENS.index(name)
        elif isinstance(value, int) and name in _AT_MOST:
            changes[name] = min(value, _AT_MOST[name])
        # Mamba-1 keeps the width of its state under the name of an MLP's.
        elif isinstance(value, int) and "intermediate_size" in name and "state_size" not in config:
            changes[name] = min(value, _WIDEST_MLP)
    return changes


def _one_layer_of_each_kind(config: dict[str, Any]) -> dict[str, Any]:
    if periods := [name for name in config if name.endswith("_layer_period")]:
        offsets = {name.replace("period", "offset"): 1 for name in periods}
        return {"num_hidden_layers": 2, **dict.fromkeys(periods, 2), **offsets}
    depth = config.get("num_hidden_layers")
    by_layer = {
        name: value
        for name, value in config.items()
        if isinstance(value, list | str) and len(value) == depth
        if "layer" in name or name.endswith("pattern")
    }
    kinds = list(zip(*by_layer.values(), strict=True)) or [()]
    kept = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index]
    changes: dict[str, Any] = {"num_hidden_layers": len(kept)}
    for name, value in by_layer.items():
        fewer = [value[index] for index in kept]
        changes[name] = "".join(fewer) if isinstance(value, str) else fewer
    return changes
