"""The flags that the commands share, checked before anything is loaded."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from conformance import extensions
from conformance.cli.output import say
from conformance.engines import EngineError
from conformance.engines.supervised import SupervisedEngine, Target, patch_from_environment
from conformance.findings import Signature
from conformance.known import known_for
from conformance.releases import choice
from conformance.releases.catalog import Release
from conformance.trace import values
from conformance.trace.fixtures import find_trace
from conformance.trace.model import BACKENDS, Trace
from conformance.trace.read import read_trace

_T = TypeVar("_T")


def parsed(flag: str, given: str | None, parse: Callable[[str], _T]) -> _T | None:
    with values.at(flag):
        return None if given is None else parse(given)


def say_backend_taken(backend: str) -> None:
    say(f"Taking the {backend} backend: there is {'an' if backend == 'gpu' else 'no'} accelerator")


class EngineFlags:
    def __init__(self, options: Namespace) -> None:
        self.vllm: str | None = options.vllm
        with values.at("--backend"):
            self.backend = values.choice(options.backend, "backend", ("auto", *BACKENDS))
        self.model = parsed("--model", options.model, values.model)
        self.assumed = parsed("--assume-version", options.assume_version, choice.assumed_version)
        self.hang_seconds = parsed("--hang-time", options.hang_time, values.seconds)
        self.extra_settings = choice.extra_settings(self.vllm)
        self.plugins = tuple(options.plugin or ())
        extensions.load(self.plugins)

    def one_trace(self, given: str) -> tuple[Path, Trace]:
        path = find_trace(given)
        return path, read_trace(path, self.extra_settings)

    def refuse_unfit(self, release: Release | None) -> None:
        if release and release.has_v0 and self.backend == "sim":
            raise EngineError(f"the sim backend needs the V1 engine, not vLLM {release.version}")

    @contextmanager
    def engine(self, release: Release | None) -> Iterator[SupervisedEngine]:
        self.refuse_unfit(release)
        backend = choice.backend_for(release, self.backend, say)
        python = choice.python_for(release, say)
        say(f"Loading {f'vLLM {release.version}' if release else 'the installed vLLM'}")
        target = Target(backend, python, self.hang_seconds, patch_from_environment())
        with SupervisedEngine(target) as engine:
            if backend == "auto":
                say_backend_taken(engine.build.backend)
            yield engine

    def known(self, engine: SupervisedEngine) -> dict[Signature, str]:
        return known_for(self.assumed or engine.build.version)
