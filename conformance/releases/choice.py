"""Which vLLM a command or a test run uses."""

from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.version import InvalidVersion, Version

from conformance.releases import catalog, environments, installed
from conformance.releases.catalog import Release
from conformance.trace.errors import BadInput, shown
from conformance.trace.model import PRESETS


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


def python_for(release: Release | None, say: Callable[[str], None]) -> Path | None:
    return environments.ensure(release, say).python if release else None


def assumed_version(given: str) -> str:
    try:
        return str(Version(given.strip()))
    except InvalidVersion:
        raise BadInput(f"{shown(given)} is not a version such as 0.34.0") from None
