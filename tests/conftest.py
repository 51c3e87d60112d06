from contextlib import ExitStack

import pytest

from tests.faults.catalog import patch_for
from tests.harness import engine_on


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
