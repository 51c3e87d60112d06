"""`pytest --pyargs conformance.suite`, run as a user would, from another folder."""

import os
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest

from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.releases.installed import installed_folder
from tests.faults.catalog import patch_for


def suite(folder, arguments, **environment):
    words = [sys.executable, "-m", "pytest", "--pyargs", "conformance.suite", "--junitxml=r.xml"]
    words += ["--vllm-time=2s", "--vllm-shards=2", "--vllm-seed=1", *arguments.split()]
    done = subprocess.run(
        words, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True
    )
    outcomes = Counter(
        next((c.get("type") or c.tag for c in case if c.tag != "properties"), "passed")
        for case in ElementTree.parse(folder / "r.xml").iter("testcase")
    )
    return done, outcomes


@pytest.mark.parametrize(
    "arguments",
    [
        "--vllm-release=0.35.0 --vllm-backend=cpu --vllm-model=mamba2 -n 2",
        "--vllm-release=0.34.0 --vllm-backend=sim",
        "--vllm-release=0.28.0 --vllm-backend=sim -k not(test_search)and(not(fronts))",
        "--vllm-release=0.7.3 --vllm-backend=cpu",
    ],
)
@pytest.mark.vllm
def test_known_bugs_are_expected_failures(tmp_path, arguments):
    done, outcomes = suite(tmp_path, arguments)
    assert done.returncode == 0, done.stdout
    assert outcomes["passed"] > 2
    assert outcomes["pytest.xfail"] > 0
    assert "vllm-conformance tested vLLM 0." in done.stdout


@pytest.mark.vllm
def test_a_fault_fails_the_search_with_a_replay_command(tmp_path):
    arguments = "--vllm-release=0.34.0 --vllm-backend=sim --vllm-shards=1 -k test_search"
    done, outcomes = suite(tmp_path, arguments, **{PATCH_VARIABLE: patch_for("abort-not-reported")})
    assert outcomes == {"failure": 1}
    assert "was aborted, but the worker was never told" in done.stdout
    assert "is confirmed on the cpu backend" in done.stdout
    assert "Replay: vllm-conformance replay reports/latest/" in done.stdout


@pytest.mark.vllm
def test_a_fixture_is_strict_in_both_directions(tmp_path):
    arguments = "--vllm-release=0.5.2 --vllm-backend=cpu --vllm-assume-version=0.7.3 "
    done, _ = suite(tmp_path, f"{arguments} -k free-called-twice")
    assert "vLLM 0.7.3 has this bug, but it did not show" in done.stdout
    done, _ = suite(tmp_path, f"{arguments} -k abort-never-reported")
    assert "vLLM 0.7.3 was not known to have this bug" in done.stdout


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
