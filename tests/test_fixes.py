"""The cause given for a finding is right: a small change to that function makes it go away."""

import pytest

from conformance.process.supervisor.script import run_script
from conformance.releases.catalog import release_for
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.evidence import FIXES
from conformance.triage.needs import needs_of
from conformance.triage.replays import judge
from conformance.versions import in_range
from tests.harness import known_on
from tests.measure.releases import backend_for
from tests.test_export import rendered

# The releases that the other tests install.
_INSTALLED = ("0.35.0", "0.34.0", "0.28.0", "0.7.3", "0.5.3", "0.5.2")
_CURES = [(name, v) for name, fix in FIXES.items() for v in fix.tested_on if v in _INSTALLED]
_NEWEST_WITH = {
    name: versions[0]
    for name, trace in shipped_fixtures().items()
    if (versions := [v for v in _INSTALLED if in_range(v, trace.expect.vllm)])
}


def _engine(engine_for, name, version, change=""):
    trace = shipped_fixtures()[name]
    is_quick = not release_for(version).has_v0 and not trace.expect.lack_on("sim")
    backend = "sim" if is_quick else backend_for(release_for(version), trace)
    return engine_for(version, backend, change)


@pytest.mark.parametrize(("name", "version"), _CURES)
def test_a_fixture_passes_under_its_fix(engine_for, name, version):
    trace = shipped_fixtures()[name]
    assert replay(_engine(engine_for, name, version), trace).reproduces

    fixed = replay(engine := _engine(engine_for, name, version, f"fix {name}"), trace)
    assert not fixed.reproduces
    # Once it gets further, a trace may meet another known bug. One fix changes the client's input.
    if not name.startswith("session-outgrows"):
        judge(engine, fixed, known_on(version), fixed.result.findings)
        assert all(finding.known_as for finding in fixed.result.findings)


@pytest.mark.parametrize("name", [n for n in _NEWEST_WITH if shipped_fixtures()[n].expect.needs])
def test_a_fixture_does_not_show_without_what_it_needs(engine_for, name):
    trace, engine = shipped_fixtures()[name], _engine(engine_for, name, _NEWEST_WITH[name])
    (finding,) = (
        f for f in replay(engine, trace).result.findings if f.signature.matches(trace.expect)
    )
    assert set(trace.expect.needs) <= set(needs_of(engine, trace, finding.signature))


# One for each short check that V1 has. `tests.measure.exports` has every open bug.
@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-inside-conv-window-raises",
        "loaded-requests-deadlock",
        "offload-stores-zeroed-block",
        "padded-prompt-keeps-its-drafts",
        "parallel-sampling-abort-keeps-parent",
        "partial-hit-copies-block-being-computed",
        "session-resumes-past-stop-token",
    ],
)
def test_its_short_script_passes_under_the_fix(engine_for, tmp_path, name):
    script = rendered(engine_for("0.35.0", "cpu"), name, tmp_path)
    assert "def scenario" in script.read_text()
    assert run_script(engine_for("0.35.0", "cpu", f"fix {name}"), script).status == 0
