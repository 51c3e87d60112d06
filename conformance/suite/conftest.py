"""One supervised engine for each pytest process. Failing to start it is an error, never a skip."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from conformance import extensions
from conformance.drive.topology import is_small
from conformance.errors import BadInput, EngineError
from conformance.plugin import TESTED
from conformance.process.supervisor.supervised import (
    SupervisedEngine,
    Target,
    patch_from_environment,
)
from conformance.releases import choice, installed
from conformance.releases.catalog import VERSIONS
from conformance.run.model_choice import choose_model
from conformance.suite.devices import device_turn
from conformance.suite.options import Options, read_options
from conformance.triage.baseline import Baseline
from conformance.triage.known import Known, known_for


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "shard" in metafunc.fixturenames:
        try:
            metafunc.parametrize("shard", range(read_options(metafunc.config).shards))
        except BadInput as error:
            raise pytest.Collector.CollectError(str(error)) from None


@pytest.fixture(scope="session")
def options(pytestconfig: pytest.Config) -> Options:
    return read_options(pytestconfig)


@pytest.fixture(scope="session")
def loaded_engine(options: Options, request: pytest.FixtureRequest) -> Iterator[SupervisedEngine]:
    if not options.release and not installed.installed_folder():
        way_out = f"Install it, or name one: --vllm-release {VERSIONS[-1]}"
        _give_up(request, f"vLLM is not installed. {way_out}")
    problem = None
    with ExitStack() as stack:
        try:
            extensions.load(options.plugins)
            like = Target(options.backend, patch=patch_from_environment(), renames=options.renames)
            target = choice.target_for(options.release, like, _say)
            engine = stack.enter_context(SupervisedEngine(target))
            choose_model(engine.build, options.model)
        except (BadInput, EngineError) as error:
            problem = str(error)
        if problem:
            way_out = ": add --vllm-backend cpu, or sim" * ("needs an accelerator" in problem)
            _give_up(request, problem + way_out)
        yield engine


@pytest.fixture(scope="session")
def baseline(loaded_engine: SupervisedEngine, options: Options) -> Iterator[Baseline | None]:
    if options.baseline is None:
        yield None
        return
    with Baseline(
        choice.baseline_for(options.baseline, loaded_engine, _say), loaded_engine
    ) as base:
        yield base


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _give_up(request: pytest.FixtureRequest, problem: str) -> None:
    """Fail this test and stop the run, since every later test would fail in the same way."""
    request.session.shouldfail = problem
    pytest.fail(problem, pytrace=False)


@pytest.fixture
def engine(
    loaded_engine: SupervisedEngine, options: Options, request: pytest.FixtureRequest
) -> Iterator[SupervisedEngine]:
    build = loaded_engine.build
    request.node.user_properties.append((TESTED, f"vLLM {build.version}, {build.backend} backend"))
    # A fixture runs on its own preset.
    model = options.model if "shard" in request.fixturenames or request.cls else None
    is_large = not is_small(choose_model(build, model)[0], build)
    if build.backend == "gpu" and "PYTEST_XDIST_WORKER" in os.environ:
        with device_turn(loaded_engine, is_large):
            yield loaded_engine
    else:
        yield loaded_engine


@pytest.fixture(scope="session")
def version(loaded_engine: SupervisedEngine, options: Options) -> str:
    return options.assumed_version or loaded_engine.build.version


@pytest.fixture(scope="session")
def known(version: str, options: Options) -> Known:
    return known_for(version, options.known)
