"""What users have stored: the files of the first release, a9d238e, and signatures."""

import shutil
from pathlib import Path

import pytest

from conformance.run.replay import replay
from conformance.trace.read import read_trace
from tests.faults.catalog import FAULTS, OFFLOADING_FAULTS, SERVER_FAULTS
from tests.harness import command_json

STORED = Path(__file__).with_name("stored")
OLD = ("--vllm=0.5.2", "--backend=cpu")
FAULT_TRACES = {path.stem: path for path in sorted((STORED / "faults").glob("*.toml"))}


def signatures(findings):
    return {(each["invariant"], each["kind"], each["cause"]) for each in findings}


def test_each_planted_fault_has_a_stored_trace():
    assert {*FAULTS, *OFFLOADING_FAULTS, *SERVER_FAULTS} == FAULT_TRACES.keys()


@pytest.mark.parametrize("name", FAULT_TRACES)
def test_a_planted_fault_keeps_its_signature(engine_for, name):
    trace = read_trace(FAULT_TRACES[name])
    backend = "cpu" if name in FAULTS and FAULTS[name].needs_runner else "sim"
    found = replay(
        engine_for("0.34.0" if name in FAULTS else "0.35.0", backend, name), trace
    ).result.findings
    expect = trace.expect
    assert (expect.invariant, expect.kind, expect.cause) in [each.signature for each in found]


@pytest.mark.vllm
def test_a_known_file_and_a_plugin_work(tmp_path):
    theirs = (f"--known={STORED / 'known-1.toml'}", f"--plugin={STORED / 'plugin-1.py'}")
    search = ("--front=sync", "--transitions=900", "--seed=1", "--workers=1", "--shrink-time=2s")
    status, result = command_json("fuzz", *OLD, "--no-known", *theirs, *search, cwd=tmp_path)
    known_as = {each["invariant"]: each["known_as"] for each in result["findings"]}
    assert (status, known_as["x-twins-run"]) == (1, None)
    assert "We never abort" in [each["known_as"] for each in result["findings"]]
    assert [entry["invariant"] for entry in result["quiet_entries"]] == ["progress"]


@pytest.mark.vllm
def test_an_exported_script_fails_where_its_bug_is_and_passes_after():
    status, result = command_json("exec", STORED / "script-1.py", *OLD)
    assert (status, result["findings"][0]["known_as"]) == (1, "abort-never-reported")
    assert command_json("exec", STORED / "script-1.py", "--vllm=0.5.3", "--backend=cpu")[0] == 0


@pytest.mark.vllm
def test_a_campaign_carries_on_and_its_findings_keep_their_signatures(tmp_path):
    folder = shutil.copytree(STORED / "campaign-1", tmp_path / "copy")
    _, before = command_json("report", folder)
    search = ("--no-known", "--transitions=1", "--workers=1", "--shrink-time=1s", f"--out={folder}")
    _, after = command_json("fuzz", f"--vllm={before['vllm']}", "--backend=cpu", *search)
    assert signatures(after["findings"]) >= signatures(before["findings"]) > set()
    assert after["gone"] == []
