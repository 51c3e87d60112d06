"""`vllm-conformance doctor`: say whether this machine can run each backend, and what is driven."""

import json
import os
import platform
from argparse import Namespace
from collections.abc import Iterator
from importlib.metadata import version

import psutil

from conformance.cli import NO_ENGINE
from conformance.cli.flags import EngineFlags
from conformance.cli.output import show
from conformance.drive.surface import Names, Surface
from conformance.printable import one_line
from conformance.releases import catalog, choice, environments, installed
from conformance.releases.catalog import Release
from conformance.releases.try_backends import try_backends

_PACKAGES = ("vllm-conformance", "hypothesis", "pytest", "pytest-xdist", "uv")
_WORDS = {True: "can run", False: "cannot run", None: "not tried"}


def run(options: Namespace) -> int:
    cached = [each.version for each in environments.cached() if each.is_ready]
    release = EngineFlags(options).vllm or _release_to_try(cached)
    memory = psutil.virtual_memory()
    machine = {
        "packages": ", ".join(f"{name} {version(name)}" for name in _PACKAGES),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory.available / 1e9:.0f} GB free of {memory.total / 1e9:.0f} GB",
        "cached": ", ".join(cached) or "no release",
        "tried": str(release or f"the vLLM in {installed.installed_folder()}"),
    }
    answers, surface = try_backends(release)
    if options.json:
        backends = {name: answer._asdict() for name, answer in answers.items()}
        parts = surface and {part: names._asdict() for part, names in _parts(surface).items()}
        show(json.dumps({"machine": machine, "backends": backends, "surface": parts}, indent=1))
    else:
        verdicts = {name: f"{_WORDS[can]}: {why}" for name, (can, why) in answers.items()}
        rows = (machine | verdicts).items()
        lines = [f"{name:<9}{one_line(' '.join(what.split()))}" for name, what in rows]
        show("\n".join([*lines, *(_describe(surface) if surface else ())]))
    return NO_ENGINE if all(answer.can_run is False for answer in answers.values()) else 0


def _parts(surface: Surface) -> dict[str, Names]:
    return {part: names for part, names in surface._asdict().items() if isinstance(names, Names)}


def _describe(surface: Surface) -> Iterator[str]:
    yield "\nWhat a search drives of this build (--json has every name, and each reason):"
    parts = {"scheduler and cache settings": surface.settings.among(surface.of_scheduling)}
    for part, names in (parts | _parts(surface)).items():
        line = f"  {part.replace('_', ' ')}: {len(names.driven)} of {sum(map(len, names))}"
        yield one_line(f"{line}; unknown: {', '.join(names.unknown)}" if names.unknown else line)


def _release_to_try(cached: list[str]) -> Release | None:
    """The release that `fuzz` would use, or the newest cached one if that needs a download."""
    release = choice.choose_release(None, None)
    if release and cached and release.version not in cached:
        return catalog.release_for(cached[-1])
    return release
