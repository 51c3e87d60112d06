"""What the releases a9d238e and 001734a stored or documented still works.

001734a wrote stored/campaign-with-corpus-1, which is cut down to one finding and three traces of
its corpus. a9d238e wrote the other files whose names end in -1.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from conformance import api
from conformance.campaign import corpus_folder
from conformance.campaign.folder import Folder
from conformance.cli.parser import parse
from conformance.findings.results import Replay, Status
from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.releases import bisect_ranges, bisect_report
from conformance.releases.bisect_replay import Trial
from conformance.releases.environments import CACHE_VARIABLE
from conformance.report import json_result
from conformance.trace.fixtures import find_trace
from conformance.trace.read import read_trace
from tests.harness import as_json, command_json, nightly

STORED = Path(__file__).with_name("stored")
WITH_CORPUS = STORED / "campaign-with-corpus-1"
OLD = ("--vllm=0.5.2", "--backend=cpu")

_OF_BOTH = (
    "--vllm 0.35.0 --baseline 0.34.0 --rename vllm.a.b=c --config serve.yaml --git-bisect "
    "--model jamba --backend cpu --assume-version 0.35.0 --hang-time 30s --plugin mine.py "
    "--strict --json"
)
COMMAND_LINES = (
    f"fuzz {_OF_BOTH} --time 10m --transitions 9 --seed 1 --out nightly --workers 2 --tx popen "
    "--known known.toml --no-known --engine max_num_seqs=4 --front sync --shrink-time 60s",
    f"replay a.toml b.jsonl {_OF_BOTH} --front both --engine max_num_seqs=4 --aborts 0.1 --seed 1 "
    "--pool 8 --out found",
    "affects --config serve.yaml --vllm 0.35.0 --assume-version 0.35.0 --json",
    "bisect a.toml --releases 0.5.2,0.5.3 --max-disk 40GB --model jamba --backend cpu "
    "--plugin mine.py --json",
    "export a.toml --pytest --force --out here --vllm 0.35.0 --model jamba --backend cpu "
    "--assume-version 0.35.0 --rename vllm.a.b=c",
    "exec repro_a.py --vllm 0.34.0 --model jamba --backend cpu --assume-version 0.34.0 --strict "
    "--json",
    "report nightly --json",
    "doctor --vllm 0.35.0 --json",
    "envs",
    "envs prune 0.7.3",
)
PYTEST_OPTIONS = (
    "backend model release baseline rename assume-version time shards transitions seed engine out "
    "known plugin strict"
)
API_NAMES = (
    "BadInput EngineError replay invariant use_machine use_worker_probe Machine.do Machine.new_id "
    "Machine.live_ids Machine.block_size Machine.max_model_len Machine.requests TestCase.vllm "
    "TestCase.model TestCase.backend TestCase.known TestCase.engine TestCase.engines "
    "TestCase.settings TestCase.seed TestCase.machine Finding.invariant Finding.kind Finding.cause "
    "Finding.message Finding.severity Finding.known Transition.sort Transition.requests "
    "Transition.pools Transition.pending Transition.delivered"
)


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
    assert result.keys() >= {"format", "vllm", "backend", "model", "notes", "status", "output"}
    assert command_here("exec", script, f"--vllm={later}", "--backend=cpu").returncode == 0


@pytest.mark.vllm
def test_a_campaign_carries_on_and_its_findings_keep_their_signatures(tmp_path):
    folder = shutil.copytree(STORED / "campaign-1", tmp_path / "copy")
    _, before = command_json("report", folder)
    search = ("--no-known", "--transitions=1", "--workers=1", "--shrink-time=1s", f"--out={folder}")
    _, after = command_json("fuzz", f"--vllm={before['vllm']}", "--backend=cpu", *search)
    assert signatures(after["findings"]) >= signatures(before["findings"]) > set()
    assert after["gone"] == []


def test_a_later_campaign_reports_every_key_and_value_that_it_stored(tmp_path):
    shutil.copytree(WITH_CORPUS, tmp_path / WITH_CORPUS.name)
    then = json.loads((WITH_CORPUS / "result.json").read_text())
    status, now = command_json("report", WITH_CORPUS.name, cwd=tmp_path)
    (finding_then,), (finding_now,) = then.pop("findings"), now["findings"]
    assert status == 0
    assert {key: now[key] for key in then} == then
    assert {key: finding_now[key] for key in finding_then} == finding_then


def test_a_later_campaign_keeps_its_trace_and_its_whole_corpus(tmp_path):
    folder = shutil.copytree(WITH_CORPUS, tmp_path / "copy")
    ((_, trace),) = Folder(folder).open()
    assert trace.ops == Folder(folder).latest().result.findings[0].trace.ops
    assert [len(each.ops) for each in corpus_folder.read(folder, ())] == [19, 14, 11]


def test_replay_and_bisect_keep_their_json_keys():
    result = Folder(WITH_CORPUS).latest().result
    finding = result.findings[0]
    result.baseline, finding.status = "0.34.0", "introduced"
    replays = [Replay(finding.trace, result, (), {})]
    replayed = json.loads(json_result.replays_json(replays, Status.FAILED))
    assert replayed.keys() >= {"format", "verdict", "reached", "skipped", "baseline", "fixed"}
    assert replayed["findings"][0]["status"] == "introduced"
    own = {"front", "reproduces", "altered", "aftermath", "disagreement", "findings"}
    assert replayed["replays"][0].keys() >= own

    trials = [Trial("0.35.0", seen=(finding.signature,), roots=(finding.signature,))]
    bisected = json.loads(bisect_report.as_json(bisect_ranges.extents(trials, None), trials, 1))
    assert bisected["releases"][0].keys() >= {"vllm", "backend", "model", "problem"}
    (found,) = bisected["findings"]
    assert (found["vllm"], found["releases"][0]["verdict"]) == (["==0.35.0"], "affected")


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line.split()[0])
def test_a_documented_command_takes_its_documented_flags(line):
    assert parse(shlex.split(line)).command == line.split()[0]


def test_the_documented_pytest_options_and_variables_exist(pytestconfig):
    options = {f"vllm_{name.replace('-', '_')}" for name in PYTEST_OPTIONS.split()}
    assert options <= vars(pytestconfig.option).keys()
    assert (CACHE_VARIABLE, PATCH_VARIABLE) == ("VLLM_CONFORMANCE_CACHE", "VLLM_CONFORMANCE_PATCH")


def test_the_documented_names_of_the_api_exist():
    def exists(name):
        owner, _, member = name.rpartition(".")
        return member in dir(getattr(api, owner) if owner else api)

    assert [name for name in API_NAMES.split() if not exists(name)] == []


def test_every_fixture_that_was_shipped_is_found_by_its_name():
    names = (STORED / "fixture-names.txt").read_text().split()
    assert [name for name in names if not read_trace(find_trace(name)).expect] == []
