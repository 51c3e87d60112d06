"""Which model runs, where a release lacks the one that was asked for."""

from collections.abc import Sequence

from conformance.drive.setup import Build
from conformance.errors import BadInput
from conformance.trace.model import ALL_PRESETS, LACKING_ON, PRESETS

# Which presets may stand in for which, from the nearest on. Jamba's order also picks the default.
_NEAREST = {
    "jamba": ("nemotron-h", "mamba", "mamba2"),
    "nemotron-h": ("jamba", "mamba2", "mamba"),
    "mamba": ("mamba2", "jamba", "nemotron-h"),
    "mamba2": ("mamba", "nemotron-h", "jamba"),
}


def choose_model(
    build: Build, asked: str | None, in_trace: str | None = None
) -> tuple[str, list[str]]:
    """The model to run, and a note if it stands in for the trace's."""
    model = asked or in_trace or "jamba"
    if model not in PRESETS or model in build.presets:
        return model, []
    if model in LACKING_ON[build.backend] and build.has_core_process:
        able = " or ".join(each for each, lacking in LACKING_ON.items() if model not in lacking)
        raise BadInput(f"{model} runs only with --backend {able}")
    lack = f"vLLM {build.version} has no {model}"
    nearest = [preset for preset in _NEAREST.get(model, ()) if preset in build.presets]
    if asked or not nearest:
        raise BadInput(f"{lack}; its presets are: {', '.join(build.presets) or 'none'}")
    return nearest[0], [f"{lack}, so {nearest[0]} ran in its place"] if in_trace else []


def choose_models(build: Build, asked: Sequence[str], seed: int) -> list[str]:
    """Each worker takes them in turn, from one that its seed picks."""
    named = [m for each in asked for m in (build.presets if each == ALL_PRESETS else [each])]
    models = [choose_model(build, model)[0] for model in dict.fromkeys(named) or (None,)]
    first = seed % len(models)
    return models[first:] + models[:first]
