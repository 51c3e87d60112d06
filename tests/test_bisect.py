"""Ranges of releases, and the disk limit, for which real uv installs small wheels made here."""

import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from conformance.check.violations import Signature
from conformance.errors import EngineError
from conformance.releases import bisect_ranges, catalog, disk_limit, environments
from conformance.releases.bisect_replay import Trial
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Expect
from conformance.trace.write import dumps
from tests.harness import command, command_json
from tests.test_environments import make_wheel

LOST = Signature("finished-id-delivery", "lost", "idle step")
LEAK = Signature("slot-count", "leaked", "finish")
CRASH = Signature("no-crash", "exception", "step")
VERSIONS = ("0.5.1", "0.5.2", "0.5.3")
WHEEL_GB = 0.004


@pytest.mark.vllm
def test_the_range_comes_from_the_operations_and_not_from_the_stated_one(tmp_path):
    trace = replace(shipped_fixtures()["allocate-before-release"], expect=Expect(vllm=("==0.7.3",)))
    (tmp_path / "trace.toml").write_text(dumps(trace))
    status, result = command_json("bisect", tmp_path / "trace.toml", "--releases", "0.7.3,0.5.2")
    (finding,) = (each for each in result["findings"] if each["kind"] == "exception")
    assert (status, finding["vllm"]) == (1, ["==0.5.2"])
    assert [each["verdict"] for each in finding["releases"]] == ["affected", "unaffected"]


def test_a_bug_that_came_back_has_two_ranges_and_its_effects_have_none():
    hit = ("0.5.1", "0.6.5", "0.7.3", "0.10.2")
    trials = [
        Trial(version, seen=(LOST, LEAK), roots=(LOST,)) if version in hit else Trial(version)
        for version in catalog.VERSIONS
    ]
    (extent,) = bisect_ranges.extents(trials, None)
    assert extent.specifiers == ["==0.5.1", ">=0.6.5,<=0.10.2"]


def test_each_root_finding_has_its_own_range_unless_one_is_meant():
    trials = [
        Trial("0.35.0", seen=(LOST, LEAK), roots=(LOST, LEAK)),
        Trial("0.36.0", seen=(LEAK,), roots=(LEAK,)),
    ]
    assert [e.specifiers for e in bisect_ranges.extents(trials, None)] == [
        ["==0.35.0"],
        [">=0.35.0"],
    ]
    assert [e.specifiers for e in bisect_ranges.extents(trials, Expect("slot-count"))] == [
        [">=0.35.0"]
    ]


@pytest.mark.parametrize(
    "middle",
    [
        Trial("0.5.2", problem="it cannot be installed"),
        Trial("0.5.2", altered=("this vLLM lacks a setting",)),
        Trial("0.5.2", unchecked=((LOST.invariant, "it cannot be seen"),)),
        Trial("0.5.2", seen=(CRASH,)),
    ],
)
def test_a_release_that_cannot_run_the_trace_is_neither_good_nor_bad(middle):
    trials = [Trial("0.5.1", seen=(LOST,)), middle, Trial("0.5.3", seen=(LOST,))]
    (extent,) = bisect_ranges.extents(trials, Expect(*LOST))
    assert extent.verdicts[1].verdict == "unknown"
    assert extent.specifiers == ["==0.5.1", "==0.5.3"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--max-disk 40", 2, "--max-disk: expected a size"),
        ("--releases 0.5.x", 2, "unknown vLLM release"),
        ("--releases <0.2", 2, "holds none of"),
        ("--releases <0.6 --backend sim", 3, "unknown: the sim backend needs the V1 engine"),
        ("--releases 0.5.2 --max-disk 1GB", 3, "unknown: installing it needs about 6 GB"),
    ],
)
def test_what_cannot_work_installs_nothing(tmp_path, arguments, status, message):
    cache = {environments.CACHE_VARIABLE: str(tmp_path)}
    done = command("bisect", "abort-never-reported", *arguments.split(), env=cache)
    assert done.returncode == status
    assert message in done.stdout + done.stderr
    assert not (tmp_path / "envs").exists()


@pytest.fixture
def small_releases(tmp_path, monkeypatch):
    make_wheel(tmp_path, "setuptools", "1")
    for version in VERSIONS:
        make_wheel(tmp_path, "vllm", version)
        with zipfile.ZipFile(tmp_path / f"vllm-{version}-py3-none-any.whl", "a") as wheel:
            wheel.writestr("vllm/kernels", os.urandom(int(WHEEL_GB * 10**9)))
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{tmp_path}']\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv(environments.CACHE_VARIABLE, str(tmp_path / "cache"))
    return [catalog.Release(each, None, (), True, disk_gb=1.1 * WHEEL_GB) for each in VERSIONS]


def cached():
    return [environment.version for environment in environments.cached()]


def test_the_limit_counts_uv_s_downloads_and_spares_what_was_there(small_releases, tmp_path):
    def used():
        du = subprocess.check_output(["du", "-sckB1", tmp_path / "cache", tmp_path / "uv"])
        return int(du.split()[-2]) / 10**9

    theirs, *others = small_releases
    environments.install(theirs, print)
    limit = 2.5 * WHEEL_GB
    with disk_limit.installer(limit, print) as install:
        for release in (theirs, *others):
            install(release)
            assert release.version in cached()
            assert used() <= limit
    assert cached() == ["0.5.1", "0.5.3"]


@pytest.mark.parametrize("through_us", [True, False])
def test_an_environment_in_use_is_not_removed(small_releases, through_us):
    first, second, _ = small_releases
    claim = "from conformance.releases import catalog, environments as e; "
    claim += "e.ensure(catalog.release_for('0.5.1'), print); "
    with disk_limit.installer(1.5 * WHEEL_GB, print) as install:
        install(first)
        python = sys.executable if through_us else environments.cached()[0].python
        words = [python, "-uc", f"{claim * through_us}print(); input()"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
            user.stdout.readline()
            with pytest.raises(EngineError, match="must stay"):
                install(second)
            assert cached() == ["0.5.1"]
            user.communicate(b"\n")
        install(second)
    assert cached() == ["0.5.2"]


def test_a_release_larger_than_its_estimate_does_not_stay_over_the_limit(small_releases):
    with (
        disk_limit.installer(WHEEL_GB / 2, print) as install,
        pytest.raises(EngineError, match="fit"),
    ):
        install(small_releases[0]._replace(disk_gb=WHEEL_GB / 4))
    assert environments.gigabytes_in(environments.cache_folder()) < WHEEL_GB / 2


def test_a_backend_on_which_the_trace_may_not_show_clears_no_release():
    (extent,) = bisect_ranges.extents(
        [Trial("0.35.0", backend="cpu")], Expect(*LOST, backends=("sim",))
    )
    assert extent.verdicts[0].verdict == "unknown"
