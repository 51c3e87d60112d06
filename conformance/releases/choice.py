"""Which vLLM a command or a test run uses."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from conformance.releases import catalog, environments, installed
from conformance.releases.catalog import Release
from conformance.trace.errors import BadInput, shown
from conformance.trace.model import PRESETS, Trace


def choose_release(
    asked: str | None,
    model: str | None,
    trace_model: str | None = None,
    affected: Iterable[str] = (),
) -> Release | None:
    """None stands for the installed vLLM."""
    if asked is None:
        if installed.installed_folder():
            return None
        return catalog.newest_for(model or trace_model, affected, must_have=model in PRESETS)
    release = catalog.release_for(asked)
    if model in PRESETS and model not in release.presets:
        raise BadInput(
            f"vLLM {release.version} has no {model}; its presets are: {', '.join(release.presets)}"
        )
    return release


def choose_for_trace(asked: str | None, model: str | None, trace: Trace) -> Release | None:
    return choose_release(asked, model, trace.model, trace.expect.vllm if trace.expect else ())


def choose_for_all(asked: str | None, models: Sequence[str]) -> Release | None:
    """The oldest of the models' own choices has them all, or is refused for the one it lacks."""
    releases = [choose_release(asked, model) for model in models or (None,)]
    oldest = min(releases, key=lambda release: Version(release.version if release else "0"))
    for model in models if oldest else ():
        choose_release(oldest and oldest.version, model)
    return oldest


def backend_for(release: Release | None, asked: str, say: Callable[[str], None]) -> str:
    if asked == "auto" and release and release.is_sim_only:
        say(f"Taking the sim backend, the one that supports vLLM {release.version}")
        return "sim"
    return asked


def extra_settings(asked: str | None) -> frozenset[str]:
    """Those that only the installed vLLM may have, if it is the one that runs."""
    return frozenset() if asked else installed.installed_settings()


def python_for(release: Release | None, say: Callable[[str], None]) -> Path | None:
    return environments.ensure(release, say).python if release else None


def assumed_version(given: str) -> str:
    try:
        return str(Version(given.strip()))
    except InvalidVersion:
        raise BadInput(f"{shown(given)} is not a version such as 0.34.0") from None
