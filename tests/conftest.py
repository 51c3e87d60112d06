from contextlib import ExitStack

import pytest

from conformance.releases.environments import CACHE_VARIABLE
from tests.faults.catalog import patch_for
from tests.harness import engine_on


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "engine_for" in item.fixturenames:
            item.add_marker("vllm")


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
