"""The campaign's folder and the user's known-findings file, with no engine."""

import errno
import json
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from filelock import FileLock

from conformance.campaign.folder import Folder
from conformance.campaign.fuzz import Campaign
from conformance.campaign.merge import merged
from conformance.campaign.messages import ShardTask
from conformance.campaign.specs import given_specs, local_specs
from conformance.check.violations import Signature, Violation
from conformance.errors import BadInput
from conformance.findings.results import Finding, Outcome, Result
from conformance.findings.timeline import Lane, Row
from conformance.report import formats, traces
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Prefix, Step
from conformance.trace.read import read_trace
from conformance.triage.known import known_for, read_known

STORED = Path(__file__).with_name("stored")


def finding(cause="leak", steps=1):
    add = Add("a", 5, 1, prefix=Prefix("b", 2))
    lanes = (Lane("a", "waiting", 0, (1,)),)
    row = Row(add, "add", False, ("a",), (), (), (), (("slots", 1, 4),), lanes)
    trace = Trace((add, *[Step()] * steps), {"max_num_seqs": 2}, "jamba")
    return Finding(Violation(Signature("slot-count", "leaked", cause), "m"), trace, timeline=(row,))


def outcome(*findings, day=1):
    result = Result("0.7.3", "cpu", "jamba", list(findings), transitions=9)
    return Outcome(result, 1, f"2026-01-0{day}T00:00:00Z", ("--vllm", "0.7.3"))


def night(path, *findings, day=1, replays=False):
    folder = Folder(path)
    earlier = [file for file, _ in folder.open()]
    folder.keep(kept := outcome(*findings, day=day), earlier if replays else ())
    return kept


def lengths(path):
    return {trace.expect.cause: len(trace.ops) for _, trace in Folder(path).open()}


def test_a_run_comes_back_as_it_was_kept(tmp_path):
    assert night(tmp_path, finding()) == Folder(tmp_path).latest()


def test_a_feature_that_one_shard_could_not_prove_stays_unproven(tmp_path):
    kept, other = outcome(), outcome().result
    kept.result.proven, other.unproven = ["hits", "stores"], {"stores": "none was made"}
    kept.result = merged([kept.result, other])
    Folder(tmp_path).keep(kept)
    result = Folder(tmp_path).latest().result
    assert (result.proven, result.unproven) == (["hits"], {"stores": "none was made"})


def test_an_unjudged_sighting_is_kept_as_such_and_displaces_no_earlier_finding(tmp_path):
    night(tmp_path, finding(steps=3))
    again, other = (replace(finding(cause), is_unjudged=True) for cause in ("leak", "other"))
    assert night(tmp_path, again, other, day=2, replays=True) == Folder(tmp_path).latest()
    assert lengths(tmp_path) == {"leak": 4, "other": 2}
    assert [f.signature.cause for f in night(tmp_path, day=3, replays=True).gone] == ["leak"]


def test_with_a_seed_the_number_of_shards_does_not_go_by_free_memory(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(total=16 << 30, available=3 << 30))
    assert [len(local_specs(None, 0, 1, has_seed)) for has_seed in (False, True)] == [1, 4]


def test_the_shortest_trace_is_kept_and_the_first_date(tmp_path):
    night(tmp_path, finding(steps=3))
    night(tmp_path, finding(steps=1), day=2)
    (third,) = night(tmp_path, finding(steps=2), day=3).new
    assert (lengths(tmp_path), third.since) == ({"leak": 2}, "2026-01-01")


def test_a_shorter_trace_gives_way_once_it_no_longer_reproduces(tmp_path):
    night(tmp_path, finding(steps=1))
    night(tmp_path, finding(steps=4), replays=True)
    assert lengths(tmp_path) == {"leak": 5}


def test_shrinking_removes_this_runs_longer_traces_and_no_earlier_runs(tmp_path):
    (earlier,) = night(tmp_path, finding(steps=5)).new
    folder = Folder(tmp_path)
    folder.open()
    for steps in (5, 3, 1):
        folder.keep(outcome(finding(steps=steps)))
    assert sorted(len(read_trace(path).ops) for path in tmp_path.glob("*.toml")) == [2, 6]
    assert earlier.path.exists()


def test_what_did_not_show_again_is_listed_until_its_trace_is_deleted(tmp_path):
    (first,) = night(tmp_path, finding()).new
    assert night(tmp_path, replays=False).gone == []
    assert [each.path for each in night(tmp_path, replays=True).gone] == [first.path]
    first.path.unlink()
    assert night(tmp_path, replays=True).gone == []


def test_what_is_new_on_one_host_is_new_though_another_knows_a_shorter_trace():
    known, new = finding(steps=1), finding(steps=3)
    known.known_as = "a fixture"
    assert merged([outcome(known).result, outcome(new).result]).findings[0].known_as is None


def test_a_folder_of_traces_alone_is_taken_in(tmp_path):
    for steps in (4, 2):
        traces.save(finding(steps=steps), tmp_path)
    (tmp_path / "notes.toml").write_text("not a trace")
    assert lengths(tmp_path) == {"leak": 3}


def test_a_trace_that_is_not_replayed_is_named(tmp_path):
    (tmp_path / "typo.TOML").write_text('format = 1\nops = [{ op = "stpe" }]')
    (tmp_path / "bare.toml").write_text('format = 1\nops = [{ op = "step" }]')
    (tmp_path / "known.toml").write_text(f'format = 1\n{ENTRY}reason = "r"')
    (folder := Folder(tmp_path)).open()
    bare, typo = folder.notes
    assert "bare.toml: its [expect] lacks" in bare
    assert "typo.TOML: ops: operation 1" in typo and "did you mean 'step'" in typo


def test_a_regression_takes_the_place_of_the_shorter_known_trace_that_it_resembles(tmp_path):
    known, regression = finding(steps=1), finding(steps=4)
    known.known_as, regression.evidence = "a fixture", "It still fails with that bug's fix."
    night(tmp_path, known)
    night(tmp_path, regression, day=2)
    assert (lengths(tmp_path), regression.since) == ({"leak": 5}, None)
    assert Folder(tmp_path).latest().new[0].evidence == regression.evidence


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_run_that_gets_nowhere_leaves_no_earlier_verdict(tmp_path, monkeypatch, is_disk_full):
    known = finding()
    known.known_as = "a fixture"
    formats.write_all(night(tmp_path, known), tmp_path)
    assert "Passed" in (tmp_path / "summary.md").read_text()

    def sync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        if is_disk_full:
            disk.setattr(os, "fsync", sync)
        Campaign(ShardTask(60, 1), tmp_path, strict=False)
    assert Folder(tmp_path).latest().status == "Incomplete"
    assert [path.name for path in tmp_path.iterdir() if "assed" in path.read_text()] in (
        [],
        ["report.html"],  # its style sheet names every verdict
    )
    assert is_disk_full or "<h1>Incomplete" in (tmp_path / "report.html").read_text()
    assert night(tmp_path, finding(), day=2).new[0].since == "2026-01-01"


def test_another_users_lock_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(FileLock, "acquire", Mock(side_effect=PermissionError))
    with pytest.raises(BadInput, match=r"\.lock belongs to another user"):
        Folder(tmp_path).open()


def test_a_stored_folder_of_format_1_opens(tmp_path):
    path = shutil.copytree(STORED / "campaign-1", tmp_path / "copy")
    latest = Folder(path).latest()
    assert latest.new and all(each.timeline and each.path.exists() for each in latest.new)
    assert len(Folder(path).open()) == len(latest.result.findings)


@pytest.mark.parametrize(
    ("index", "message"), [('{"format": 2}', "upgrade"), ('{"form', "Move it away"), ("[]", "Move")]
)
def test_an_index_that_we_cannot_read_is_left_as_it_is(tmp_path, index, message):
    (tmp_path / "campaign.json").write_text(index)
    with pytest.raises(BadInput, match=message):
        Folder(tmp_path).open()
    assert (tmp_path / "campaign.json").read_text() == index


@pytest.mark.parametrize(
    ("right", "wrong"),
    [('"transitions": 9', '"transitions": "9"'), ('"prompt": 5', '"prompt": []')],
)
def test_a_value_of_the_wrong_type_in_the_index_is_named(tmp_path, right, wrong):
    night(tmp_path, finding())
    index = tmp_path / "campaign.json"
    index.write_text(index.read_text().replace(right, wrong))
    with pytest.raises(BadInput, match=right.split('"')[1]):
        Folder(tmp_path).latest()


@pytest.mark.parametrize("writes_that_fit", [0, 1])
def test_a_full_disk_leaves_the_folder_whole(tmp_path, monkeypatch, writes_that_fit):
    before = night(tmp_path, finding())
    room = iter(range(writes_that_fit))

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(OSError, match="No space"):
        full.setattr(os, "fsync", sync)
        night(tmp_path, finding("other"))
    assert Folder(tmp_path).latest() == before
    assert not list(tmp_path.glob(".*part"))
    night(tmp_path, finding("other"))
    assert set(lengths(tmp_path)) == {"leak", "other"}


def many_findings(path, name):
    folder = Folder(path)
    folder.open()
    for number in range(20):
        folder.keep(outcome(finding(f"{name} {number}"), finding("shared", steps=20 - number)))


def test_two_campaigns_share_a_folder(tmp_path):
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(many_findings, [tmp_path] * 2, "ab"))
    index = json.loads((tmp_path / "campaign.json").read_text())["findings"]
    assert len(index) == 41
    assert all((tmp_path / entry["file"]).exists() for entry in index)
    assert lengths(tmp_path)["shared"] == 2


def test_shards_findings_merge_by_signature():
    results = [outcome(finding(steps=3), finding("other")), outcome(finding(steps=1))]
    total = merged([each.result for each in results])
    assert [(f.count, len(f.trace.ops)) for f in total.findings] == [(2, 2), (1, 2)]
    assert total.transitions == 18


def test_each_shard_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [spec[-1] for spec in local_specs(None, 4, 1)] == list("4567")
    assert [spec[-4:] for spec in local_specs(None, 4, 2)] == ["=4,5", "=6,7"]
    with pytest.raises(BadInput, match="need 6 GPUs, and there are 4"):
        local_specs(3, 4, 2)


def test_xdists_repeats_are_written_out():
    assert given_specs(["2*popen", "ssh=a//python=b"]) == ["popen", "popen", "ssh=a//python=b"]


ENTRY = '[[known]]\ninvariant = "progress"\nkind = "stalled"\ncause = "c"\n'


def test_a_known_entry_holds_for_its_releases(tmp_path):
    (path := tmp_path / "known.toml").write_text(f'format = 1\n{ENTRY}reason = "r"\nvllm = "<0.35"')
    entries = read_known(path)
    assert known_for("0.34.0", entries, uses_fixtures=False).accepted == {
        ("progress", "stalled", "c"): "r"
    }
    assert known_for("0.35.0", entries, uses_fixtures=False).accepted == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"format = 1\n{ENTRY}", "entry 1: the key 'reason' is missing"),
        (f'format = 1\n{ENTRY}reason = " "', "reason: must not be empty"),
        (f'format = 1\n{ENTRY}raeson = "r"', "did you mean 'reason'"),
        ("format = 2", "upgrade"),
        (f'{ENTRY}reason = "r"', "'format' is missing"),
    ],
)
def test_a_wrong_known_findings_file_says_where(tmp_path, text, message):
    (path := tmp_path / "known.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_known(path)
