"""The cause given for a finding is right: a small change to that function makes it go away."""

import pytest

from conformance.engines.script import run_script
from conformance.releases.catalog import release_for
from conformance.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.fixes import FIXES
from tests.faults.fixes_v0 import V0_FIXES
from tests.harness import known_on
from tests.measure.releases import backend_for
from tests.test_export import rendered

# Of V0, the releases that the other tests install.
_ALL = FIXES | {n: fix for n, fix in V0_FIXES.items() if fix.vllm in ("0.5.2", "0.5.3", "0.7.3")}


@pytest.mark.parametrize("name", _ALL)
def test_a_fixture_passes_under_its_fix(engine_for, name):
    version, trace = _ALL[name].vllm, shipped_fixtures()[name]
    backend = backend_for(release_for(version), trace)
    assert replay(engine_for(version, backend), trace).reproduces

    fixed = replay(engine_for(version, backend, f"fix {name}"), trace, known=known_on(version))
    assert not fixed.reproduces
    # Once it gets further, a trace may meet another known bug.
    assert all(finding.known_as for finding in fixed.result.findings)


_NO_SCRIPT = (
    "checkpoint-overwrites-last-state",  # a lone run has the same fault
    "pipeline-runs-drafts-alone",
    "session-resumes-from-wrong-draft",
)


@pytest.mark.parametrize("name", [name for name in FIXES if name not in _NO_SCRIPT])
def test_its_exported_script_passes_under_the_fix(engine_for, tmp_path, name):
    version = FIXES[name].vllm
    script = rendered(engine_for(version, "cpu"), name, tmp_path, False)
    assert run_script(engine_for(version, "cpu"), script).status == 1
    assert run_script(engine_for(version, "cpu", f"fix {name}"), script).status == 0
