"""The cause given for a finding is right: a small change to that function makes it go away."""

import pytest

from conformance.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.fixes import FIXES
from tests.harness import known_on


@pytest.mark.parametrize("name", FIXES)
def test_a_fixture_passes_under_its_fix(engine_for, name):
    version, trace = FIXES[name].vllm, shipped_fixtures()[name]
    backend = "sim" if trace.expect.backends == ("sim",) else "cpu"
    assert replay(engine_for(version, backend), trace).reproduces

    fixed = replay(engine_for(version, backend, f"fix {name}"), trace, known=known_on(version))
    # Once it gets further, a trace may meet another known bug.
    assert not {finding.known_as for finding in fixed.result.findings} & {None, name}
