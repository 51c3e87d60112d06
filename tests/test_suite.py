"""`pytest --pyargs conformance.suite`, run as a user would, from another folder."""

import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest

from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.releases.installed import installed_folder
from tests.faults.catalog import patch_for
from tests.harness import BEFORE_NEWEST, NEWEST

_SHORT = "--vllm-transitions=400 --vllm-shards=2"
ON_AGE = "only the newest three releases"


def suite(folder, arguments, budget=_SHORT, **environment):
    words = [sys.executable, "-m", "pytest", "--pyargs", "conformance.suite", "--junitxml=r.xml"]
    words += shlex.split(f"--vllm-seed=1 {budget} {arguments}")
    done = subprocess.run(
        words, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True
    )
    outcomes = Counter(
        next((c.get("type") or c.tag for c in case if c.tag != "properties"), "passed")
        for case in ElementTree.parse(folder / "r.xml").iter("testcase")
    )
    return done, outcomes


@pytest.mark.vllm
def test_each_kind_of_test_runs_on_the_newest_release(tmp_path):
    # A bug that is open, one that was fixed, and one that only V0 can have.
    fixtures = "resume-from-unwritten-state] or free-called-twice] or multi-step"
    flags = f"--vllm-release={NEWEST} --vllm-backend=sim -rA"
    chosen = f"{flags} -k 'test_search or TestMachine or {fixtures}'"
    # Enough to reach each core situation, or the search would be skipped as inconclusive.
    done, outcomes = suite(tmp_path, chosen, "--vllm-transitions=3000 --vllm-shards=1")
    assert done.returncode == 0, done.stdout
    assert all(outcomes[each] for each in ("passed", "pytest.xfail", "pytest.skip"))
    for kind in ("test_search", "TestMachine", "test_fixture", "test_fronts_agree"):
        assert re.search(rf"(?m)^PASSED \S+::{kind}", done.stdout)
    assert f"vllm-conformance tested vLLM {NEWEST}, sim backend" in done.stdout
    assert ON_AGE not in done.stdout


@pytest.mark.vllm
def test_on_two_workers_a_search_of_an_older_release_says_what_to_expect(tmp_path):
    flags = "--vllm-release=0.5.2 --vllm-backend=cpu -n 2 -rP"
    done, outcomes = suite(tmp_path, f"{flags} -k 'test_search or abort-never-reported]'")
    assert (done.returncode, outcomes["pytest.xfail"]) == (0, 1), done.stdout
    assert "vllm-conformance tested vLLM 0.5.2" in done.stdout
    assert ON_AGE in done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        f"--vllm-release={NEWEST} --vllm-backend=cpu --vllm-model=mamba2 -n 2",
        *(f"--vllm-release={each} --vllm-backend=sim" for each in (NEWEST, *BEFORE_NEWEST)),
        "--vllm-release=0.28.0 --vllm-backend=sim -k 'not test_search and not fronts'",
        "--vllm-release=0.7.3 --vllm-backend=cpu",
    ],
)
@pytest.mark.nightly
@pytest.mark.vllm
def test_known_bugs_are_expected_failures(tmp_path, arguments):
    done, outcomes = suite(tmp_path, arguments)
    assert done.returncode == 0, done.stdout
    assert outcomes["passed"] > 2
    assert outcomes["pytest.xfail"] > 0
    assert "vllm-conformance tested vLLM 0." in done.stdout


@pytest.mark.vllm
def test_a_fault_fails_the_search_with_a_replay_command(tmp_path):
    arguments = f"--vllm-release={NEWEST} --vllm-backend=sim --vllm-shards=1 -k test_search"
    done, outcomes = suite(tmp_path, arguments, **{PATCH_VARIABLE: patch_for("abort-not-reported")})
    assert outcomes == {"failure": 1}
    assert "was aborted, but the worker was never told" in done.stdout
    assert "is confirmed on the cpu backend" in done.stdout
    assert "Replay: vllm-conformance replay reports/latest/" in done.stdout


@pytest.mark.vllm
def test_a_fixture_is_strict_in_both_directions(tmp_path):
    arguments = "--vllm-release=0.5.2 --vllm-backend=cpu --vllm-assume-version=0.7.3"
    done, _ = suite(tmp_path, f"{arguments} -k 'free-called-twice or abort-never-reported'")
    assert "vLLM 0.7.3 has this bug, but it did not show" in done.stdout
    assert "vLLM 0.7.3 was not known to have this bug" in done.stdout


REFUSES_PRIORITY = """
from conformance.patching.edits import Changes, Edit

first = "def _verify_args(self) -> None:"
refusal = "if self.policy == 'priority': raise ValueError('priority is no longer supported')"
edit = Edit("config:SchedulerConfig._verify_args", first, f"{first}\\n        {refusal}")
Changes().apply([edit])
"""


@pytest.mark.vllm
def test_settings_that_only_the_baseline_accepts_fail_their_fixture(tmp_path):
    (patch := tmp_path / "refuses.py").write_text(REFUSES_PRIORITY)
    flags = "--vllm-release=0.7.3 --vllm-baseline=0.7.3 --vllm-backend=cpu"
    chosen = "test_fixture[priority-victim-finishes-unreported]"
    done, outcomes = suite(tmp_path, f"{flags} -k {chosen}", **{PATCH_VARIABLE: str(patch)})
    assert outcomes == {"failure": 1}, done.stdout
    assert "settings that the baseline accepts are refused" in done.stdout


@pytest.mark.vllm
def test_no_accelerator_is_an_error_and_never_a_skip(tmp_path):
    done, outcomes = suite(tmp_path, "--vllm-release=0.5.2", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, outcomes) == (1, {"error": 1})
    assert "the gpu backend needs an accelerator" in done.stdout
    assert "add --vllm-backend cpu" in done.stdout


@pytest.mark.skipif(bool(installed_folder()), reason="vLLM is installed here")
def test_no_vllm_is_an_error_and_never_a_skip(tmp_path):
    done, outcomes = suite(tmp_path, "--vllm-backend=cpu")
    assert set(outcomes) == {"error"}
    assert "vLLM is not installed" in done.stdout
    assert f"--vllm-release {NEWEST}" in done.stdout
