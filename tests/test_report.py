import json
import shlex
from dataclasses import replace
from pathlib import Path

from conformance.check.violations import Signature, Violation
from conformance.cli.report import exit_status
from conformance.findings.results import Finding, KnownEntry, Result
from conformance.findings.timeline import Row
from conformance.report import html, json_result, junit, markdown, text, traces, wording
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
    assert Path(shlex.split(shown.splitlines()[-1])[3]) == found.path
    assert read_trace(found.path).ops == found.trace.ops
    written = json.loads(json_result.search_json(outcome_of(found)))
    assert HOSTILE in written["findings"][0]["message"]


def test_a_later_run_overwrites_no_earlier_trace(tmp_path):
    for prompt in (5, 6):
        traces.save(finding(prompt), tmp_path)
    assert sorted(read_trace(path).ops[0].prompt for path in tmp_path.iterdir()) == [5, 6]


def test_a_situation_never_reached_shows():
    assert "never  preemption" in text.describe_search(outcome_of(reached={"preemption": 0}))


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
