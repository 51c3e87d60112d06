"""What users have stored: the files of the first release, a9d238e."""

import shutil
from pathlib import Path

import pytest

from tests.harness import as_json, command_json, nightly

STORED = Path(__file__).with_name("stored")
OLD = ("--vllm=0.5.2", "--backend=cpu")


def signatures(findings):
    return {(each["invariant"], each["kind"], each["cause"]) for each in findings}


@pytest.mark.vllm
def test_a_known_file_and_a_plugin_work(tmp_path):
    theirs = (f"--known={STORED / 'known-1.toml'}", f"--plugin={STORED / 'plugin-1.py'}")
    search = ("--front=sync", "--transitions=1500", "--seed=1", "--workers=1", "--shrink-time=2s")
    status, result = command_json("fuzz", *OLD, "--no-known", *theirs, *search, cwd=tmp_path)
    known_as = {each["invariant"]: each["known_as"] for each in result["findings"]}
    assert (status, known_as["x-twins-run"]) == (1, None)
    assert "We never abort" in [each["known_as"] for each in result["findings"]]
    assert [entry["invariant"] for entry in result["quiet_entries"]] == ["progress"]


@pytest.mark.parametrize("later", ["0.7.3", nightly("0.5.3")])
def test_an_exported_script_fails_where_its_bug_is_and_passes_after(command_here, later):
    script = STORED / "script-1.py"
    status, result = as_json(command_here("exec", script, *OLD, "--json"))
    assert (status, result["findings"][0]["known_as"]) == (1, "abort-never-reported")
    assert command_here("exec", script, f"--vllm={later}", "--backend=cpu").returncode == 0


@pytest.mark.vllm
def test_a_campaign_carries_on_and_its_findings_keep_their_signatures(tmp_path):
    folder = shutil.copytree(STORED / "campaign-1", tmp_path / "copy")
    _, before = command_json("report", folder)
    search = ("--no-known", "--transitions=1", "--workers=1", "--shrink-time=1s", f"--out={folder}")
    _, after = command_json("fuzz", f"--vllm={before['vllm']}", "--backend=cpu", *search)
    assert signatures(after["findings"]) >= signatures(before["findings"]) > set()
    assert after["gone"] == []
