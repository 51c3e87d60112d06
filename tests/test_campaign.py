"""`fuzz` as a nightly job runs it. vLLM 0.5.2 is quick to load, and loses every aborted ID."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import inf

import psutil
import pytest

from conformance.campaign import cluster
from conformance.campaign.fuzz import Campaign
from conformance.campaign.messages import ShardTask
from conformance.cli.report import exit_status
from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.releases.catalog import release_for
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Step
from tests.faults.catalog import patch_for
from tests.harness import IN_PROCESS, NEWEST, as_json, command, command_json, nightly
from tests.processes import running, wait_for

OLD = ("--vllm=0.5.2", "--backend=cpu", "--front=sync", "--shrink-time=1s")
LOST = {
    "invariant": "finished-id-delivery",
    "kind": "lost",
    "cause": "abort: never put in _finished_requests_ids",
}


def the(findings, **wanted):
    (found,) = (each for each in findings if wanted.items() <= each.items())
    return found


def latest_in(folder):
    return json.loads((folder / "campaign.json").read_text())["latest"]


def transitions_in(folder):
    return latest_in(folder)["transitions"]


@pytest.mark.vllm
def test_a_night_carries_on_from_the_one_before(tmp_path):
    night = ("fuzz", *OLD, "--no-known", "--workers=1", f"--out={tmp_path}")
    status, first = command_json(*night, "--transitions=80", "--seed=1", env={"CI": "1"})
    assert (status, the(first["findings"], **LOST)["since"]) == (1, None)
    assert command_json("report", tmp_path) == (1, first)
    assert {"report.html", "junit.xml", "summary.md", "result.json"} < set(os.listdir(tmp_path))

    entries = [{**LOST, "reason": "ours"}, {**LOST, "cause": "mended", "reason": "old"}]
    lines = ("[[known]]\n" + "".join(f'{k} = "{v}"\n' for k, v in e.items()) for e in entries)
    (known := tmp_path / "known.toml").write_text("format = 1\n" + "".join(lines))
    _, second = command_json(*night, "--transitions=1", f"--known={known}", env={"CI": "1"})
    again = the(second["findings"], **LOST)
    assert second["seed"] != first["seed"]
    assert (again["known_as"], again["first_seen_s"]) == ("ours", 0)
    assert again["since"] == first["started"][:10]
    assert again["ops"] <= the(first["findings"], **LOST)["ops"]
    assert [entry["reason"] for entry in second["quiet_entries"]] == ["old"]


@pytest.mark.vllm
def test_findings_of_two_gateways_merge(tmp_path):
    with ExitStack() as stack:
        specs = []
        for name in "ab":
            serve = [sys.executable, "-um", "execnet.script.socketserver", "127.0.0.1:0"]
            server = stack.enter_context(subprocess.Popen(serve, stdout=subprocess.PIPE, text=True))
            stack.callback(server.kill)
            port = server.stdout.readline().strip(")\n").split()[-1]
            specs.append(f"--tx=socket=127.0.0.1:{port}//chdir={tmp_path / name}")
        flags = ("--no-known", "--transitions=160", "--seed=1", f"--out={tmp_path / 'out'}")
        status, result = command_json("fuzz", *OLD, *flags, *specs)
    assert (status, result["workers"], result["problem"]) == (1, 2, None)
    assert the(result["findings"], **LOST)["count"] >= 2
    assert len(list((tmp_path / "out").glob("*.toml"))) == len(result["findings"])
    assert all(
        (tmp_path / name).is_dir() and not list((tmp_path / name).glob("*.toml")) for name in "ab"
    )


@pytest.mark.vllm
def test_a_machine_that_is_down_does_not_cost_the_others_their_night(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"--tx=socket=127.0.0.1:{closed.getsockname()[1]}"
        search = ("--transitions=20", "--seed=1", "--workers=1")
        status, result = command_json("fuzz", *OLD, *search, down, cwd=tmp_path)
    assert status == 3
    assert "shard 2" in result["problem"] and "cannot be reached" in result["problem"]
    assert result["transitions"] > 0


LOSSES = pytest.mark.parametrize(
    ("fault", "kind"), [("endless-loop", "hang"), ("hard-exit", "exit")]
)


@LOSSES
def test_a_search_goes_on_after_each_lost_engine(engine_for, monkeypatch, fault, kind):
    engine = engine_for(NEWEST, "sim", fault)
    monkeypatch.setattr(engine, "hang_seconds", 2)
    settings = {"max_num_seqs": 4, "max_model_len": 64}
    aborting = Trace((Add("a", 5, 4), Step(), Abort("a")), settings, "llama")
    earlier = (aborting, aborting, replace(aborting, ops=(Add("a", 5, 4), Step(7))))
    plan = Plan("llama", inf, 1, shrink_seconds=0, earlier=earlier, transitions=0, **IN_PROCESS)
    result = (search := Search(engine, plan)).run()
    (found,) = result.findings
    assert (*found.signature[:2], found.is_new, found.count) == ("no-crash", kind, True, 2)
    assert kind == "exit" or "finish_requests" in found.violation.detail
    assert (search.replayed, search.unplayable, result.ours) == (3, (), [])


@LOSSES
@pytest.mark.nightly
def test_a_lost_engine_is_a_finding_and_the_campaign_goes_on(
    command_here, monkeypatch, fault, kind
):
    monkeypatch.setenv(PATCH_VARIABLE, patch_for(fault))
    flags = (f"--vllm={NEWEST}", "--backend=sim", "--hang-time=1s", "--front=sync", "--model=llama")
    search = ("--transitions=150", "--seed=1", "--shrink-time=1s", "--workers=1")
    status, result = command_json("fuzz", *flags, *search, "--engine=tensor_parallel_size=1")
    # Ending a session's input aborts it too, which is a finding of its own.
    (found,) = (each for each in result["findings"] if each["cause"].startswith("abort: "))
    assert (found["invariant"], found["kind"], found["known"]) == ("no-crash", kind, False)
    assert (status, result["problem"]) == (1, None)
    assert found["count"] > 1 and result["transitions"] >= 150
    assert kind == "exit" or "finish_requests" in found["detail"]
    _, again = as_json(command_here("replay", found["trace"], *flags, "--json"))
    assert again["replays"][0]["reproduces"]


def ours_in(folder):
    return " ".join(each["cause"] for each in latest_in(folder)["findings"] if each["is_ours"])


@pytest.mark.vllm
def test_a_killed_engine_and_a_killed_shard_are_ours_and_are_replaced(tmp_path):
    words = ("fuzz", *OLD, "--time=1h", "--workers=1", "--seed=1", f"--out={tmp_path}")
    # A wide batch meets a known bug under another signature, and may be unjudged as the run ends.
    with running(*words, "--engine=max_num_seqs=4", log=tmp_path / "log") as fuzz:
        wait_for(lambda: fuzz.said("Searching") and transitions_in(tmp_path))
        # One that dies as it replays for triage only spoils that replay, and is not reported.
        for _ in range(10):
            for server in wait_for(fuzz.engine_servers):
                with suppress(psutil.NoSuchProcess):
                    server.kill()
            enough = transitions_in(tmp_path) + 500
            wait_for(lambda enough=enough: transitions_in(tmp_path) > enough)
            if is_reported := "Killed in unknown" in ours_in(tmp_path):
                break
        assert is_reported
        fuzz.shards()[0].send_signal(signal.SIGSEGV)
        wait_for(lambda: "a campaign's worker" in ours_in(tmp_path))
        before = transitions_in(tmp_path)
        wait_for(lambda: transitions_in(tmp_path) > before)
        fuzz.process.terminate()
        assert fuzz.process.wait(300) == 130
    status, result = command_json("report", tmp_path)
    assert (status, [f for f in result["findings"] if not f["known"]]) == (3, [])
    lost = the(result["harness_faults"], cause="a campaign's worker")
    assert "Segmentation fault" in lost["detail"] and "shard_process.py" in lost["detail"]
    assert "[engine]" in (tmp_path / lost["trace"]).read_text()


@pytest.mark.vllm
def test_a_frozen_shard_is_ended(tmp_path, monkeypatch):
    order = ShardTask(inf, 1, release_for("0.5.2"), "cpu", front="sync")
    campaign, frozen, usual = Campaign(order, tmp_path, strict=False), [], cluster.SILENT_SECONDS

    def freeze(outcome, _):
        # Only the frozen process gets little patience, since a busy machine delays any other.
        if outcome.result.ours:
            monkeypatch.setattr(cluster, "SILENT_SECONDS", usual)
            campaign._cluster.ask_to_stop()
        elif outcome.result.transitions and not frozen:
            frozen.append(campaign._shards[0].status.pid)
            os.kill(frozen[0], signal.SIGSTOP)
            monkeypatch.setattr(cluster, "SILENT_SECONDS", 2)

    outcome = campaign.run([("popen", "cpu")], print, freeze)
    assert [f.signature for f in outcome.result.ours] == [
        ("no-crash", "hang", "a campaign's worker")
    ]
    assert (outcome.new, exit_status(outcome)) == ([], 3)


@pytest.mark.vllm
def test_transitions_are_a_budget_for_all_shards_in_a_folder_of_any_name(tmp_path):
    (here := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    flags = ("--transitions=300", "--workers=2", "--seed=1", f"--out={here}")
    # The installed command does not have its folder on `sys.path` either.
    status, result = command_json("fuzz", *OLD, *flags, cwd=here, env={"PYTHONSAFEPATH": "1"})
    assert (status, result["problem"], result["workers"]) == (0, None, 2)
    assert 300 <= result["transitions"] < 600


@pytest.mark.parametrize(
    ("send", "stop"),
    [
        (os.killpg, signal.SIGINT),
        nightly(os.kill, signal.SIGTERM),
        nightly(os.killpg, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
@pytest.mark.vllm
def test_a_stopped_campaign_keeps_its_findings_and_leaves_no_process(tmp_path, send, stop):
    words = ("fuzz", *OLD, "--no-known", "--time=1h", "--workers=1", "--seed=1")
    words += (f"--out={tmp_path}",)
    with running(*words, log=tmp_path / "log", TMPDIR=str(tmp_path)) as fuzz:
        wait_for(lambda: fuzz.said(LOST["cause"]))
        assert len(fuzz.members()) >= 4
        send(fuzz.process.pid, stop)
        status = fuzz.process.wait(300)
        wait_for(lambda: not fuzz.members())
    if stop != signal.SIGKILL:
        assert (status, list(tmp_path.glob("vllm-conformance-*"))) == (130, [])
        assert "Replay: vllm-conformance replay" in fuzz.output
    _, result = command_json("report", tmp_path)
    assert result["problem"]
    assert os.path.exists(the(result["findings"], **LOST)["trace"])


@pytest.mark.vllm
def test_several_models_share_a_campaign(tmp_path):
    flags = ("--vllm=0.7.3", "--backend=cpu", "--workers=1", "--transitions=1", "--seed=2")
    _, result = command_json("fuzz", *flags, "--model=jamba, mamba", cwd=tmp_path)
    assert result["model"] == "jamba, mamba"
    done = command("fuzz", f"--vllm={NEWEST}", "--model=mamba2,jamba", cwd=tmp_path)
    assert (done.returncode, f"{NEWEST} has no jamba" in done.stderr) == (2, True)
