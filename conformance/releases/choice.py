"""Choose the vLLM that a command or a test run uses."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from conformance.errors import BadInput, shown
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.releases import catalog, environments, installed, trees
from conformance.releases.catalog import Release
from conformance.trace import values
from conformance.trace.model import PRESETS, Trace
from conformance.versions import parse_version


def named(given: str, assumed: str | None = None, fallback: Release | None = None) -> Release:
    """The release or source tree that a `--vllm` value names."""
    if trees.is_path(given):
        return trees.release_of_tree(given, assumed, fallback)
    return catalog.release_for(given)


def named_pair(
    tested: str | None, baseline: str | None, assumed: str | None, flags: tuple[str, str]
) -> tuple[Release | None, Release | None]:
    """The tested build and its baseline. A tree with no version assumes the other's."""
    base = None
    with suppress(BadInput):
        base = None if baseline is None else named(baseline)
    with values.at(flags[0]):
        asked = None if tested is None else named(tested, assumed, base)
    if baseline is not None and base is None:
        with values.at(flags[1]):
            base = named(baseline, assumed, asked)
    return asked, base


def choose_release(
    asked: Release | None,
    model: str | None,
    trace_model: str | None = None,
    affected: Iterable[str] = (),
) -> Release | None:
    """None stands for the installed vLLM."""
    if asked is None:
        if installed.installed_folder():
            return None
        return catalog.newest_for(model or trace_model, affected, must_have=model in PRESETS)
    if model in PRESETS and model not in asked.presets:
        raise BadInput(f"{asked} has no {model}; its presets are: {', '.join(asked.presets)}")
    return asked


def choose_for_trace(asked: Release | None, model: str | None, trace: Trace) -> Release | None:
    return choose_release(asked, model, trace.model, trace.expect.vllm if trace.expect else ())


def choose_for_all(asked: Release | None, models: Sequence[str]) -> Release | None:
    """The oldest of the models' default releases. Raises BadInput if it lacks one of them."""
    releases = [choose_release(asked, model) for model in models or (None,)]
    oldest = min(releases, key=lambda release: Version(release.version if release else "0"))
    for model in models if oldest else ():
        choose_release(oldest, model)
    return oldest


def backend_for(release: Release | None, asked: str, say: Callable[[str], None]) -> str:
    if asked == "auto" and release and release.is_sim_only:
        say(f"Taking the sim backend, the one that supports vLLM {release.version}")
        return "sim"
    return asked


def extra_settings(asked: Release | None) -> frozenset[str]:
    """The `EngineArgs` of a source tree or the installed vLLM, which may have some of its own."""
    folder = installed.installed_folder() if asked is None else asked.tree and asked.tree / "vllm"
    return installed.settings_in(folder) if folder else frozenset()


def python_for(release: Release | None, say: Callable[[str], None]) -> Path | None:
    return environments.ensure(release, say).python if release else None


def target_for(release: Release | None, like: Target, say: Callable[[str], None]) -> Target:
    tree, version = (release.tree, release.tree_version) if release else (None, None)
    return replace(like, python=python_for(release, say), tree=tree, tree_version=version)


def baseline_for(release: Release, tested: SupervisedEngine, say: Callable[[str], None]) -> Target:
    """The baseline runs on the same backend, without the patch, which is part of the change."""
    return target_for(
        release, replace(tested.target, backend=tested.build.backend, patch=None), say
    )


def assumed_version(given: str) -> str:
    if (version := parse_version(given)) is None:
        raise BadInput(f"{shown(given)} is not a version such as {catalog.VERSIONS[-1]}")
    return str(version)
