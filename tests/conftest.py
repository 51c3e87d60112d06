import signal
from contextlib import ExitStack, nullcontext
from subprocess import CompletedProcess

import pytest

from conformance import cli
from conformance.releases.environments import CACHE_VARIABLE
from tests.faults.catalog import patch_for
from tests.harness import engine_on

# A worker takes a whole file at a time, so the two end together only if the long ones go first.
_LONGEST = (
    *("test_trees", "test_planted_faults", "test_triage", "test_campaign", "test_export"),
    *(
        "test_backends",
        "test_watch_command",
        "test_watch",
        "test_fixes",
        "test_gpu_path",
        "test_suite",
        "test_supervision",
    ),
)


def pytest_configure(config):
    # Or xdist would order the files by their number of tests.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "engine_for" in item.fixturenames:
            item.add_marker("vllm")
    with_vllm = sorted({item.path.stem for item in items if item.get_closest_marker("vllm")})
    order = [*_LONGEST, *with_vllm]
    place = {name: order.index(name) for name in order}
    items.sort(key=lambda item: place.get(item.path.stem, len(order)))


@pytest.fixture(autouse=True)
def _no_vllm_without_its_mark(request, monkeypatch, tmp_path_factory):
    """A test that lacks the mark and needs vLLM fails, on a machine that has it too."""
    if not request.node.get_closest_marker("vllm"):
        empty = tmp_path_factory.getbasetemp() / "no-vllm"
        monkeypatch.setenv(CACHE_VARIABLE, str(empty))
        monkeypatch.setenv("UV_OFFLINE", "1")
        monkeypatch.setenv("UV_CACHE_DIR", str(empty / "uv"))


@pytest.fixture(scope="session")
def _engines():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def engine_for(_engines):
    """A real vLLM, loaded once for all tests. With no vLLM to be had, the test fails."""
    stack, loaded = _engines

    def get(version, backend, change=""):
        if (version, backend) not in loaded:
            loaded[version, backend] = stack.enter_context(engine_on(version, backend))
        loaded[version, backend].patch(patch_for(change))
        return loaded[version, backend]

    return get


@pytest.fixture
def shared_engines(engine_for, monkeypatch):
    """The API, and a command in this process, get those engines and load none of their own."""

    def shared(target):
        assert not (target.tree or target.renames), "no shared engine has these"
        engine = engine_for(target.python.parents[1].name, target.backend)
        if target.patch:
            engine.patch(target.patch)
        monkeypatch.setattr(engine, "hang_seconds", target.hang_seconds or engine.hang_seconds)
        return nullcontext(engine)

    for module in ("conformance.api", "conformance.cli.flags"):
        monkeypatch.setattr(f"{module}.SupervisedEngine", shared)


@pytest.fixture
def command_here(shared_engines, capsys, monkeypatch, tmp_path):
    """`replay`, `export` or `exec` in this process, in `tmp_path`. It needs a `--backend`."""

    def run(*arguments):
        words = list(map(str, arguments))
        capsys.readouterr()
        return CompletedProcess(words, cli.main(words), *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    on_stop = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_stop)
