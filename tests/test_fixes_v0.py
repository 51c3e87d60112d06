"""The cause given for a V0 finding is right: a small change to that function makes it go away."""

import pytest

from conformance.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.fixes_v0 import V0_FIXES
from tests.harness import known_on

# The V0 releases that the other tests install.
_UNDER_TEST = ("0.5.2", "0.5.3", "0.7.3")


@pytest.mark.parametrize("name", [name for name in V0_FIXES if V0_FIXES[name].vllm in _UNDER_TEST])
def test_a_v0_fixture_passes_under_its_fix(engine_for, name):
    version, trace = V0_FIXES[name].vllm, shipped_fixtures()[name]
    assert replay(engine_for(version, "cpu"), trace).reproduces

    fixed = replay(engine_for(version, "cpu", f"fix {name}"), trace, known=known_on(version))
    # Variants share a signature, which is known by the name of only one of them.
    assert not fixed.reproduces
    # Once it gets further, a trace may meet another known bug.
    assert all(finding.known_as for finding in fixed.result.findings)
