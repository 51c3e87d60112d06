"""The page, the JUnit file and the job summary, each read back by a real parser."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from conformance.check.invariants import INVARIANTS
from conformance.check.violations import Signature
from conformance.findings.results import KnownEntry
from conformance.report import html, junit, markdown, text
from tests.outcomes import MARKUP, hostile_outcome, leak, long_finding, outcome_of

ENTRY = KnownEntry(Signature("progress", "stuck", "on swap"), "tracked in our fork", (">=0.7",))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source.encode().decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, *(name for name, _ in attrs)))
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def summary_page(outcome):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return Page(parser.render(markdown.summary(outcome)))


def suite_of(outcome):
    return ElementTree.fromstring(junit.xml(outcome).encode())[0]


def cases_of(outcome):
    return {
        (case.get("classname").partition(".")[2], case.get("name")): [child.tag for child in case]
        for case in suite_of(outcome).iter("testcase")
    }


def junit_text(outcome):
    return "\n".join(f"{part.text} {part.get('message')}" for part in suite_of(outcome).iter())


@pytest.fixture(
    params=[
        pytest.param(text.describe_search, id="terminal"),
        pytest.param(lambda outcome: Page(html.page(outcome)).text, id="html"),
        pytest.param(lambda outcome: summary_page(outcome).text, id="markdown"),
        pytest.param(junit_text, id="junit"),
    ]
)
def read(request):
    return request.param


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (outcome_of(), "Passed: no new finding"),
        (outcome_of(leak(known_as="a-fixture")), "Passed: no new finding"),
        (outcome_of(leak(severity="warning")), "Passed: 1 new warning"),
        (outcome_of(leak(severity="warning"), strict=True), "Failed: 1 new finding"),
        (outcome_of(leak(since="2026-01-02")), "Failed: 1 new finding, seen before"),
        (outcome_of(problem="interrupted"), "Incomplete: the run did not go to its end"),
        (outcome_of(leak(), problem=""), "Incomplete: the run did not go to its end; 1 new"),
        (outcome_of(transitions=0), "Incomplete: no transition was made"),
        (outcome_of(reached={"preemption": 0}), "Inconclusive: no new finding, but the search"),
        (outcome_of(leak(), reached={"preemption": 0}), "Failed: 1 new finding"),
        (outcome_of(leak(is_ours=True)), "Incomplete: a fault that is not"),
        (outcome_of(leak(status="pre-existing")), "Passed: no new finding"),
    ],
)
def test_every_format_gives_the_same_verdict(read, outcome, verdict):
    shown = read(outcome)
    assert verdict in shown
    assert set(re.findall("Passed|Failed|Inconclusive|Incomplete", shown)) == {
        verdict.partition(":")[0]
    }


def test_no_format_leaves_anything_out(read):
    outcome = outcome_of(
        leak(since="2026-01-02", detail="Traceback\nIndexError: pop"),
        leak("other", known_as="a-fixture", timeline=()),
        skipped={"output-isolation": "this engine lacks logprobs"},
        notes=["block_size became 16"],
        replay_flags=("--vllm", "0.7.3"),
        problem="the engine would not start",
        quiet_entries=[ENTRY],
        gone=[leak("since fixed")],
    )
    shown = read(outcome)
    for words in (
        '"a" leaked',
        "vllm-conformance replay out/leak.toml --vllm 0.7.3",
        "IndexError: pop",
        "First found on 2026-01-02",
        "a-fixture",
        "this engine lacks logprobs",
        "block_size became 16",
        "the engine would not start",
        "progress: stuck; on swap (vLLM >=0.7): tracked in our fork",
        "slot-count: leaked; since fixed",
    ):
        assert words in shown


def test_a_blind_probe_leaves_a_run_incomplete_unless_it_failed(read):
    for findings, verdict in [
        ((), "Incomplete: our probes could not be shown to see hand-overs"),
        ((leak(),), "Failed: 1 new finding"),
    ]:
        outcome = outcome_of(*findings)
        outcome.result.unproven = {"hand-overs": "nothing was copied"}
        assert verdict in read(outcome)
        assert "hand-overs: nothing was copied" in read(outcome)


def test_what_nobody_has_seen_yet_comes_first(read):
    shown = read(
        outcome_of(
            leak(name="mild", severity="warning"),
            leak(name="old", since="2026-01-02"),
            leak(name="fresh"),
        )
    )
    assert shown.index('"fresh"') < shown.index('"old"') < shown.index('"mild"')


def test_markup_arrives_as_text(read):
    shown = read(hostile_outcome())
    assert MARKUP.partition("\n")[0] in shown
    assert r"</pre></details>\r\x00\x1b[2J\u202e\ufffe\ud800日本" in shown


@pytest.mark.parametrize("parse", [lambda outcome: Page(html.page(outcome)), summary_page])
def test_markup_adds_no_element(parse):
    harmless = re.sub(r"[^\n]", "x", MARKUP)
    assert parse(hostile_outcome()).tags == parse(hostile_outcome(harmless)).tags


def test_the_summary_has_foreign_text_in_code_only():
    """Anywhere else, GitHub would turn `@team` into a mention."""
    blocks = MarkdownIt().parse(markdown.summary(hostile_outcome()))
    leaves = [leaf for block in blocks for leaf in block.children or [block]]
    assert {leaf.type for leaf in leaves if "@team" in leaf.content} == {
        "code_inline",
        "code_block",
    }


def test_the_page_links_only_to_itself_and_its_folder():
    source = html.page(outcome_of(leak(path=Path("/runs/out/javascript:a #1.toml"))))
    assert set(Page(source).links) == {"#new", "./javascript%3Aa%20%231.toml"}
    assert not re.search(r"<script|url\(|@import", source)


def test_a_situation_never_reached_comes_before_the_others():
    outcome = outcome_of(reached={"idle step": 1200, "preemption": 0})
    in_order = r"Scheduling\s*preemptions\s*never\s*steps with nothing to run\s*1,200"
    assert re.search(in_order, Page(html.page(outcome)).text)
    assert re.search(r"Never reached\s*preemptions\s*What", summary_page(outcome).text)


def test_junit_tells_failures_skips_errors_and_passes_apart():
    outcome = outcome_of(
        leak("new"),
        leak("known", known_as="a-fixture"),
        leak("mild", severity="warning"),
        skipped={"output-isolation": "this engine lacks logprobs"},
        problem="interrupted",
        quiet_entries=[ENTRY],
    )
    assert cases_of(outcome) == {
        **{(name, "holds"): [] for name in INVARIANTS if name != "slot-count"},
        ("run", "goes to its end"): ["error"],
        ("slot-count", "leaked; new"): ["failure"],
        ("slot-count", "leaked; known"): ["skipped"],
        ("slot-count", "leaked; mild"): ["system-out"],
        ("output-isolation", "holds"): ["skipped"],
        ("known-findings-file", "progress: stuck; on swap"): ["skipped"],
    }
    totals = [suite_of(outcome).get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert totals == [str(len(INVARIANTS) + 4), "1", "1", "3"]
    assert cases_of(replace(outcome, strict=True))["slot-count", "leaked; mild"] == ["failure"]


def test_no_invariant_holds_on_an_engine_that_never_started():
    outcome = outcome_of(transitions=0, problem="no device")
    assert all(cases_of(outcome).values())
    assert Page(html.page(outcome)).text.count("not checked, as") == len(INVARIANTS)


def test_an_unshrunk_trace_leaves_every_report_small():
    outcome = outcome_of(long_finding(2000, 200))
    for render in (html.page, junit.xml, markdown.summary):
        assert len(render(outcome).encode()) < 70_000
    shown = Page(html.page(outcome)).text
    assert "line 0 in step" in shown and "line 19999 in step" in shown


def test_the_summary_fits_githubs_limit_and_says_what_it_left_out():
    words = "\U0001f600" * 600
    findings = [leak(f"{n}{words}", detail=f"{words}\n" * 14) for n in range(120)]
    outcome = outcome_of(
        *findings,
        *(replace(finding, known_as=words) for finding in findings),
        reached={f"{n}{words}": 0 for n in range(120)},
        notes=[words] * 120,
        problem=f"{words}\n" * 2000,
        quiet_entries=[ENTRY._replace(reason=words)] * 120,
        gone=findings,
    )
    source = markdown.summary(outcome)
    assert len(source.encode()) < 2**20
    left_out = re.findall(r"no room here for (\d+) more", source)
    assert len(left_out) == 6
    assert source.count("\n#### ") + int(left_out[0]) == len(findings)


def test_findings_past_the_pages_limit_keep_their_replay_command():
    page = Page(html.page(outcome_of(*(leak(str(n)) for n in range(html.MOST_IN_FULL + 5)))))
    assert page.tags.count(("figure",)) == html.MOST_IN_FULL
    assert page.text.count("vllm-conformance replay") == html.MOST_IN_FULL + 5
