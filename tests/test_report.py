import json
import shlex
from dataclasses import replace
from pathlib import Path

from conformance.bugs.records import bugs
from conformance.check.violations import Signature, Violation
from conformance.cli.report import exit_status
from conformance.findings.results import Finding, KnownEntry, Result
from conformance.findings.timeline import Row
from conformance.report import (
    annotations,
    html,
    json_result,
    junit,
    markdown,
    text,
    traces,
    wording,
)
from conformance.trace.model import Trace
from conformance.trace.ops import Add
from conformance.trace.read import read_trace
from tests.outcomes import hostile_outcome, leak, outcome_of

HOSTILE = '[red]"$(x)"\x1b[2J日本'


def finding(prompt=5):
    add = Add(HOSTILE, prompt, 1)
    row = Row(add, "add", False, (HOSTILE,), (), (), (), (("Mamba slots", 1, 4),))
    violation = Violation(Signature("slot-count", "leaked", "cause"), f'"{HOSTILE}" leaked')
    return Finding(violation, Trace((add,), model="jamba"), timeline=(row,))


def test_an_id_stays_text_everywhere(tmp_path):
    found = finding()
    traces.prepare_folder(folder := tmp_path / "a b; c")
    traces.save(found, folder)
    result = Result("0.7.3", "cpu", "jamba", [found])

    shown = text.describe_finding(found, result, ["--vllm", "0.7.3"])
    assert "\x1b" not in shown
    assert shown.count('[red]"$(x)"\\x1b[2J日本') == 3
    assert Path(shlex.split(shown.splitlines()[2])[3]) == found.path
    assert read_trace(found.path).ops == found.trace.ops
    written = json.loads(json_result.search_json(outcome_of(found)))
    assert HOSTILE in written["findings"][0]["message"]


def test_a_later_run_overwrites_no_earlier_trace(tmp_path):
    for prompt in (5, 6):
        traces.save(finding(prompt), tmp_path)
    assert sorted(read_trace(path).ops[0].prompt for path in tmp_path.iterdir()) == [5, 6]


def test_a_situation_never_reached_shows():
    outcome = outcome_of(reached={"preemption": 0, "abort: waiting": 3, "/v1/x: 400": 2, "odd": 1})
    assert "Never reached: preemptions\n" in text.describe_search(outcome)
    assert "Scheduling:\n   never  preemptions" in text.describe_search(outcome, verbose=True)
    assert json.loads(json_result.search_json(outcome))["situations"] == {
        "Aborts and hang-ups": {"aborted while waiting": 3},
        "Scheduling": {"preemptions": 0},
        "HTTP": {"/v1/x: 400 Bad Request": 2},
        "The search itself": {"odd": 1},
    }


def test_a_pass_fits_one_screen_however_much_it_has_to_say():
    many = [f"thing {number}" for number in range(60)]
    outcome = outcome_of(
        *(leak(cause, known_as="ours") for cause in many),
        *(leak(f"old {cause}", status="pre-existing") for cause in many),
        reached=dict.fromkeys(many, 0),
        quiet_entries=[KnownEntry(Signature("progress", "stuck", each), "") for each in many],
        gone=list(map(leak, many)),
    )
    result = outcome.result
    result.notes, result.fixed, result.skipped = many, many, {each: each for each in many}
    shown = text.describe_search(outcome)
    assert 20 <= len(shown.splitlines()) <= 25 and shown.splitlines()[-1].startswith("Passed")
    for title in (wording.PRE_EXISTING, wording.QUIET, wording.GONE, "Not checked", "60 known"):
        assert title in shown
    assert text.describe_search(outcome, verbose=True).count("thing 59") >= 8


def test_a_known_bug_is_listed_once_under_all_its_signatures_and_fixtures():
    bug = next(each for each in bugs().values() if len(each.fixes) > 1)
    names = [*bug.fixes, bug.name]
    outcome = outcome_of(*(leak(str(n), known_as=name) for n, name in enumerate(names)))
    assert wording.known_lines(outcome) == [f"{len(names)} x {bug.name}"]
    assert f"Met 1 known bug: {bug.name}\n" in text.describe_search(outcome)


def test_a_failure_leads_with_the_place_and_the_next_command():
    found = leak(where=("vllm/a.py:7", "vllm/b.py:1"), path=Path("leak.toml"))
    _, _, place, command = text.describe_search(outcome_of(found)).splitlines()[:4]
    assert place == "Look at: vllm/a.py:7, vllm/b.py:1"
    assert command.startswith("Replay: vllm-conformance replay leak.toml")


def test_github_gets_one_annotation_for_each_new_finding(monkeypatch):
    signature = Signature("a,b", "leaked", "")
    new = Finding(Violation(signature, "100%\r::x\n::y"), Trace(()), where=("vllm/a.py:7",))
    findings = [new, replace(new, known_as="ours"), replace(new, where=())]
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    assert list(annotations.for_github(findings, strict=False)) == []
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert list(annotations.for_github(findings, strict=False)) == [
        "::error file=vllm/a.py,line=7,title=vllm-conformance%3A a%2Cb::100%25\\r::x"
    ]


def test_json_describes_the_run():
    entry = KnownEntry(Signature("progress", "stuck", "swap"), "ours", (">=0.7",))
    outcome = outcome_of(
        leak(since="2026-01-02"),
        workers=2,
        problem="interrupted",
        quiet_entries=[entry],
        gone=[leak("since fixed")],
    )
    written = json.loads(json_result.search_json(outcome))
    run = [written[key] for key in ("format", "seed", "started", "workers", "problem")]
    assert run == [1, 7, "2026-01-31T22:00:00Z", 2, "interrupted"]
    assert [found["since"] for found in written["findings"]] == ["2026-01-02"]
    assert [found["cause"] for found in written["gone"]] == ["since fixed"]
    assert written["quiet_entries"] == [
        {**entry.signature._asdict(), "reason": "ours", "vllm": [">=0.7"]}
    ]


def test_an_inconclusive_run_says_what_to_change_and_fails_only_if_strict():
    outcome = outcome_of(reached={"preemption": 0})
    assert "preemption: pin no large num_gpu_blocks_override" in text.describe_search(outcome)
    assert json.loads(json_result.search_json(outcome))["verdict"] == "inconclusive"
    assert (exit_status(outcome), exit_status(replace(outcome, strict=True))) == (0, 3)


def test_nobodys_text_starts_a_line_of_the_log():
    shown = text.describe_search(hostile_outcome("x\n::error::forged"))
    assert "::error::forged" in shown
    assert [line for line in shown.splitlines() if line.startswith("::")] == []


def test_an_unjudged_sighting_is_listed_as_such_and_is_no_verdict():
    outcome = outcome_of(leak(is_unjudged=True), problem="it was interrupted")
    for render in (text.describe_search, html.page, junit.xml, markdown.summary):
        assert wording.UNJUDGED in render(outcome)
        assert "1 unjudged" in render(outcome)
    assert "<failure" not in junit.xml(outcome)
    assert '<skipped message="Unjudged' in junit.xml(outcome)
    written = json.loads(json_result.search_json(outcome))
    assert (written["findings"], [each["cause"] for each in written["unjudged"]]) == ([], ["kept"])
    assert (outcome.new, outcome.pre_existing, outcome.known) == ([], [], [])
    assert exit_status(outcome) == exit_status(replace(outcome, problem=None)) == 3
