"""Validate the flags that the commands share, and start the engine that they describe."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from conformance import extensions
from conformance.cli.output import say
from conformance.deployment.resolve import Deployment, resolve
from conformance.deployment.serve_line import read_words
from conformance.drive.setup import Devices
from conformance.drive.topology import takes_sim
from conformance.errors import EngineError
from conformance.printable import one_line
from conformance.probes import renames
from conformance.process.supervisor.supervised import (
    SupervisedEngine,
    Target,
    patch_from_environment,
)
from conformance.releases import choice, installed
from conformance.releases.catalog import VERSIONS, Release, release_for
from conformance.trace import values
from conformance.trace.fixtures import find_trace
from conformance.trace.model import BACKENDS, Settings, Trace
from conformance.trace.read import read_trace
from conformance.triage.known import Known, known_for

_T = TypeVar("_T")


def parsed(flag: str, given: str | None, parse: Callable[[str], _T]) -> _T | None:
    with values.at(flag):
        return None if given is None else parse(given)


def say_backend_taken(devices: Devices) -> None:
    if devices.problem:
        say(f"Taking the cpu backend: there is no accelerator, as {devices.problem}")
    else:
        say(f"Taking the gpu backend: there is an accelerator, {devices.what}")


class EngineFlags:
    def __init__(self, options: Namespace) -> None:
        self.assumed = parsed("--assume-version", options.assume_version, choice.assumed_version)
        self.vllm, self.baseline = choice.named_pair(
            options.vllm, options.baseline, self.assumed, ("--vllm", "--baseline")
        )
        with values.at("--rename"):
            self.renames = tuple(map(renames.parse, options.rename or ()))
        with values.at("--backend"):
            self.backend = values.choice(options.backend, "backend", ("auto", *BACKENDS))
        self.model = parsed("--model", options.model, values.model)
        self.hang_seconds = parsed("--hang-time", options.hang_time, values.seconds)
        self.extra_settings = choice.extra_settings(self.vllm)
        self.config = parsed("--config", options.config, read_words)
        self.plugins = tuple(options.plugin or ())
        extensions.load(self.plugins)

    def one_trace(self, given: str) -> tuple[Path, Trace]:
        path = find_trace(given)
        trace = read_trace(path, self.extra_settings)
        self.backend = self.backend_to_run([self.model or trace.model], trace.engine)
        return path, trace

    def backend_to_run(self, models: Sequence[str | None], settings: Settings) -> str:
        is_forced = self.backend == "auto" and any(takes_sim(each, settings) for each in models)
        return "sim" if is_forced else self.backend

    def refuse_unfit(self, release: Release | None) -> None:
        for each in (release, self.baseline):
            if each and each.has_v0 and self.backend == "sim":
                raise EngineError(f"the sim backend needs the V1 engine, not {each}")

    @contextmanager
    def engine(self, release: Release | None, backend: str = "") -> Iterator[SupervisedEngine]:
        self.refuse_unfit(release)
        backend = backend or self.backend_for(release)
        like = Target(backend, None, self.hang_seconds, patch_from_environment())
        target = choice.target_for(release, replace(like, renames=self.renames), say)
        say(f"Loading {release or 'the installed vLLM'}")
        with SupervisedEngine(target) as engine:
            if backend == "auto":
                say_backend_taken(engine.found_devices)
            yield engine

    def release_for_config(self) -> Release | None:
        """The model is not known yet, so the default is the installed vLLM, else the newest."""
        release = self.vllm or (None if installed.installed_folder() else release_for(VERSIONS[-1]))
        if release.has_v0 if release else installed.installed_has_v0():
            raise EngineError("--config takes a release with the V1 engine alone")
        return release

    def deployment(self) -> Deployment | None:
        """Resolve `--config`, and set `self.vllm` to the release that resolved it."""
        if not self.config:
            return None
        self.vllm = self.release_for_config()
        with self.engine(self.vllm, "sim") as engine:
            deployment = resolve(engine, self.config)
        for note in deployment.notes:
            say(f"note: {one_line(note)}")
        return deployment

    def backend_for(self, release: Release | None) -> str:
        return choice.backend_for(
            self.baseline, choice.backend_for(release, self.backend, say), say
        )

    def known(self, engine: SupervisedEngine) -> Known:
        return known_for(self.assumed or engine.build.version)
