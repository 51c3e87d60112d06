"""What vLLM made of the settings that it was given."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from conformance.drive.setup import Setup
from conformance.trace.model import Settings


def names_of(engine_args: type[Any]) -> frozenset[str]:
    return frozenset(field.name for field in fields(engine_args))


def altered(
    requested: Settings,
    available: frozenset[str],
    configs: Sequence[object],
    resolved: Mapping[str, object],
) -> tuple[tuple[str, str], ...]:
    """What the engine lacks or changed. `resolved` has those that its configs keep otherwise."""
    changes = []
    for name, value in requested.items():
        if name not in available:
            changes.append((name, f"this vLLM lacks {name}"))
            continue
        kept = [getattr(config, name) for config in configs if hasattr(config, name)]
        actual = resolved.get(name, kept[0] if kept else value)
        if isinstance(value, int | str) and isinstance(actual, int | str) and actual != value:
            changes.append((name, f"the engine changed {name} from {value!r} to {actual!r}"))
    return tuple(changes)


def explained(setup: Setup, refusal: str) -> str:
    """vLLM's own advice on a pool that is too small is about a GPU's memory."""
    blocks = setup.settings.get("num_gpu_blocks_override")
    if blocks and "KV cache" in refusal and "max_model_len" in refusal:
        too_few = f"num_gpu_blocks_override = {blocks} is too few for a request of max_model_len"
        return f"with {setup.model}, {too_few}, and {refusal}"
    return f"with {setup.model}, {refusal}"
