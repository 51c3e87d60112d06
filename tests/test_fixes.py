"""The cause given for a finding is right: a small change to that function makes it go away."""

import re

import pytest

from conformance.bugs.records import FOLDER, PATCH, bugs, fixes
from conformance.process.supervisor.script import run_script
from conformance.releases.catalog import release_for
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.triage.needs import needs_of
from conformance.triage.replays import judge
from conformance.versions import in_range
from tests import trees
from tests.harness import BEFORE_NEWEST, NEWEST, engine_on, known_on, nightly
from tests.measure.releases import backend_for
from tests.test_export import rendered

# The newest first.
_INSTALLED = (NEWEST, *BEFORE_NEWEST, "0.28.0", "0.7.3", "0.5.3", "0.5.2")
_PATCHES = sorted(FOLDER.glob(f"*/{PATCH}"))


def _case(name, version, is_nightly):
    return nightly(name, version) if is_nightly else (name, version)


def _versions_with(name):
    return [v for v in _INSTALLED if in_range(v, shipped_fixtures()[name].expect.vllm)]


_CURES = [
    _case(name, version, version != NEWEST)
    for version in _INSTALLED
    for name, fix in fixes().items()
    if in_range(version, fix.tested_on)
]
_NEEDS = [
    _case(name, version, is_nightly=True)
    for name, trace in shipped_fixtures().items()
    for version in _versions_with(name)[:1]
    if trace.expect.needs
]


def _engine(engine_for, name, version, change=""):
    return engine_for(version, backend_for(release_for(version), shipped_fixtures()[name]), change)


@pytest.mark.nightly
@pytest.mark.parametrize("name", [n for n in fixes() if "0.28.0" in _versions_with(n)])
def test_a_bug_is_known_on_an_older_release_that_has_it(engine_for, name):
    done = replay(engine := _engine(engine_for, name, "0.28.0"), shipped_fixtures()[name])
    judge(engine, done, known_on("0.28.0"), done.result.findings)
    assert done.reproduces
    assert all(finding.known_as for finding in done.result.findings)


@pytest.mark.parametrize(("name", "version"), _CURES)
def test_a_fixture_shows_and_passes_under_its_fix(engine_for, name, version):
    trace = shipped_fixtures()[name]
    assert replay(_engine(engine_for, name, version), trace).reproduces

    fixed = replay(engine := _engine(engine_for, name, version, f"fix {name}"), trace)
    assert not fixed.reproduces
    # Once it gets further, a trace may meet another known bug.
    if not any(name in bug.fixes and bug.fix_changes_input for bug in bugs().values()):
        judge(engine, fixed, known_on(version), fixed.result.findings)
        assert all(finding.known_as for finding in fixed.result.findings)


@pytest.mark.parametrize(("name", "version"), _NEEDS)
def test_a_fixture_does_not_show_without_what_it_needs(engine_for, name, version):
    trace, engine = shipped_fixtures()[name], _engine(engine_for, name, version)
    (finding,) = (
        f for f in replay(engine, trace).result.findings if trace.expect.matches(f.signature)
    )
    assert set(trace.expect.needs) <= set(needs_of(engine, trace, finding.signature))


@pytest.mark.parametrize("patch", _PATCHES, ids=lambda patch: patch.parent.name)
def test_a_patch_for_vllm_has_a_message_a_fix_and_a_new_test(patch):
    text = patch.read_text()
    assert re.match(r".+\n\n(.+\n)+\ndiff --git ", text)
    assert "\n+++ b/vllm/" in text
    assert re.search(r"\n--- /dev/null\n\+\+\+ b/tests/.+/test_\w+\.py\n", text)


@pytest.mark.nightly
@pytest.mark.vllm
def test_the_patches_for_vllm_apply_together_and_cure_their_fixtures(tmp_path):
    trees.git(tree := trees.copy_of(NEWEST, tmp_path / "tree"), "apply", *_PATCHES)
    with engine_on(NEWEST, "cpu", tree=tree, tree_version=NEWEST) as engine:
        for name in (patch.parent.name for patch in _PATCHES):
            assert not replay(engine, shipped_fixtures()[name]).result.findings, name


# One for each short check that V1 has.
@pytest.mark.parametrize(
    ("name", "version"),
    [
        _case(name, _versions_with(name)[0], is_nightly=name != "padded-prompt-keeps-its-drafts")
        for name in (
            "checkpoint-inside-conv-window-raises",
            "loaded-requests-deadlock",
            "offload-stores-zeroed-block",
            "padded-prompt-keeps-its-drafts",
            "parallel-sampling-abort-keeps-parent",
            "partial-hit-copies-block-being-computed",
            "session-resumes-past-stop-token",
        )
    ],
)
def test_its_short_script_passes_under_the_fix(engine_for, tmp_path, name, version):
    script = rendered(engine_for(version, "cpu"), name, tmp_path)
    assert "def scenario" in script.read_text()
    assert run_script(engine_for(version, "cpu", f"fix {name}"), script).status == 0
