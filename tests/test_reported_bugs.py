"""The reported bugs, on the releases that had them and on those that did not."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from conformance.run.fronts import fronts_differ
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Finish
from conformance.trace.write import dumps
from tests.harness import as_json, command, command_json, hunt, nightly

README = Path(__file__).parents[1] / "README.md"
IDLE_STEP = "idle-step-drops-finished-id"
AFFECTED = {
    IDLE_STEP: {"0.7.3"},
    "abort-never-reported": {"0.5.2"},
    "allocate-before-release": {"0.5.2"},
    "free-called-twice": {"0.7.3"},
}


@pytest.mark.parametrize("version", ["0.5.2", nightly("0.5.3"), "0.7.3"])
@pytest.mark.parametrize("name", AFFECTED)
def test_each_reproduces_just_where_it_was(engine_for, name, version):
    done = replay(engine_for(version, "cpu"), shipped_fixtures()[name])
    assert done.reproduces == (version in AFFECTED[name])


def test_the_abort_bug_is_found_blind(engine_for):
    expect = shipped_fixtures()["abort-never-reported"].expect
    quarry = {"it": lambda finding: expect.matches(finding.signature)}
    assert len(hunt(engine_for("0.5.2", "cpu"), "jamba", 1, 3000, quarry)["it"].trace.ops) <= 3


def test_a_replay_shows_the_slots_climbing_and_the_exception(engine_for):
    done = replay(engine_for("0.7.3", "cpu"), shipped_fixtures()[IDLE_STEP], show_aftermath=True)
    assert [f.signature.invariant for f in done.result.findings if f.follows] == ["slot-count"]
    assert done.aftermath[:3] == ("Mamba slots", 4, (1, 2, 3, 4))
    assert "IndexError" in done.aftermath.ending


@pytest.mark.vllm
def test_the_readme_shows_real_output():
    example = README.read_text().partition("```text\n$ vllm-conformance ")[2].partition("```")[0]
    words, _, shown = example.partition("\n")
    done = command(*words.split(), "--backend", "cpu")
    assert (done.returncode, done.stdout[: len(shown)]) == (1, shown)


def test_an_expectation_does_not_feed_the_verdict(engine_for):
    engine, trace = engine_for("0.7.3", "cpu"), shipped_fixtures()[IDLE_STEP]
    with_it, without = (replay(engine, t).result for t in (trace, replace(trace, expect=None)))
    assert [f.violation for f in with_it.findings] == [f.violation for f in without.findings]


@pytest.mark.parametrize("front", ["sync", "async"])
def test_the_fix_of_the_idle_step_passes(engine_for, front):
    trace = replace(shipped_fixtures()[IDLE_STEP], front=front)
    for change, errors in (("", 2), (f"fix {IDLE_STEP}", 0)):
        findings = replay(engine_for("0.7.3", "cpu", change), trace).result.findings
        assert sum(finding.fails(strict=False) for finding in findings) == errors


def test_the_fronts_disagree_only_where_one_was_fixed(engine_for):
    trace = shipped_fixtures()[IDLE_STEP]

    def on(front, change):
        return replay(engine_for("0.7.3", "cpu", change), replace(trace, front=front))

    assert fronts_differ(on("sync", ""), on("async", "")) is None
    difference = fronts_differ(on("sync", ""), on("async", f"fix {IDLE_STEP}"))
    assert "(idle step) the sync front has pending nothing, and the async front a" in difference


def test_the_double_free_is_one_warning_with_a_count(command_here, tmp_path):
    ops = (Add("r", 5, 4, count=40), *(Finish(f"r{i}") for i in range(40)))
    (path := tmp_path / "forty requests.toml").write_text(dumps(Trace(ops)))
    status, result = as_json(
        command_here("replay", path, "--vllm=0.7.3", "--backend=cpu", "--json")
    )
    (finding,) = result["findings"]
    assert (status, finding["kind"], finding["severity"]) == (0, "repeated-call", "warning")
    assert finding["count"] == 40 + 1  # the drain's request too
    assert command_here("replay", path, "--vllm=0.7.3", "--backend=cpu", "--strict").returncode == 1


def test_the_printed_replay_command_works(command_here, tmp_path):
    # Here every request that finishes is freed twice, so the first example has a finding.
    flags = [
        "--vllm=0.7.3",
        "--strict",
        "--transitions=1",
        "--seed=1",
        "--shrink-time=1s",
        "--out",
        "it's here",
    ]
    found = command("fuzz", "--no-known", *flags, cwd=tmp_path)
    assert found.returncode == 1
    assert "Taking the" in found.stderr
    line = next(line for line in found.stdout.splitlines() if line.startswith("Replay: "))
    status, result = as_json(command_here(*shlex.split(line)[2:], "--strict", "--json"))
    assert status == 1
    assert result["replays"][0]["reproduces"]

    status, result = command_json("fuzz", *flags, "--backend=cpu", cwd=tmp_path)
    assert (result["format"], result["vllm"], result["model"]) == (1, "0.7.3", "jamba")
    assert (status, result["verdict"]) == (3, "inconclusive")
    assert {finding["known"] for finding in result["findings"]} == {True}


def test_a_release_that_cannot_start_costs_the_others_nothing(command_here):
    names = ("free-called-twice", "session-resumes-from-wrong-draft")
    status, result = as_json(command_here("replay", *names, "--backend=sim", "--json"))
    assert (status, [each["reproduces"] for each in result["replays"]]) == (3, [True])
