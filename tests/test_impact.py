"""Findings are lifted to sizes that CUDA accepts, and weighed by experiment."""

import ast
import re

import pytest

from conformance.export.script import short_scripts
from conformance.export.whole import whole_script
from conformance.findings.impact import Impact
from conformance.findings.results import Finding, Outcome, Result
from conformance.findings.violations import Signature, Violation
from conformance.report import wording
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Prefix, ResetPrefixCache, Step
from conformance.trace.stretch import stretched
from conformance.triage.impact import impact_of_fixture
from conformance.triage.reduce import reduce
from conformance.triage.replays import weigh_new
from tests.measure import impact
from tests.test_export import case_with

SMALL = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 2, "num_gpu_blocks_override": 64}


def _weighed(engine, name):
    done = replay(engine, trace := shipped_fixtures()[name])
    weigh_new(engine, done)
    return next(f.impact for f in done.result.findings if f.signature.matches(trace.expect))


def test_stretching_keeps_a_length_beside_the_edge_of_its_block():
    ops = (Add("a", 9, 2), Step(), Add("b", 11, 2, prefix=Prefix("a", 8)))
    trace = Trace(ops, {**SMALL, "max_num_batched_tokens": 8})
    first = next(stretched(trace, 4, 32, 4))
    assert first.ops == (Add("a", 33, 2), Step(), Add("b", 47, 2, prefix=Prefix("a", 32)))
    sizes = {"block_size": 16, "max_model_len": 128, "max_num_batched_tokens": 32}
    assert first.engine == SMALL | sizes


@pytest.mark.parametrize(("pinned", "block"), [({}, 16), ({"block_size": 4}, 4)])
def test_a_new_finding_is_saved_at_cuda_s_sizes_unless_others_are_pinned(engine_for, pinned, block):
    engine = engine_for("0.35.0", "sim")
    ops = (Add("a", 5, 1, resumable=True), Step(3), ResetPrefixCache(force=True))
    trace = Trace(ops, {**SMALL, "enable_prefix_caching": True}, "nemotron-h")
    (finding,) = replay(engine, trace).result.findings
    reduce(engine, finding, pinned, 60)
    assert (finding.trace.engine["block_size"], finding.impact.cuda_sizes) == (block, True)
    assert [f.signature for f in replay(engine, finding.trace).result.findings] == [
        finding.signature
    ]


@pytest.mark.parametrize(
    ("name", "caller", "roomy_pool"),
    [
        ("forced-reset-fails-on-session", "administrator", True),
        # A client that hangs up leaks nothing.
        ("parallel-sampling-abort-keeps-parent", "Python code", True),
        # Its reset only stands for the traffic that pushes a prefix out.
        ("sync-load-overdraws-pool", "HTTP client", False),
        ("priority-tie-preempts-the-oldest", "HTTP client", False),
    ],
)
def test_experiments_say_who_can_cause_it_and_in_what_pool(engine_for, name, caller, roomy_pool):
    for found in (_weighed(engine_for("0.35.0", "sim"), name), impact_of_fixture(name)):
        assert (found.caller, found.roomy_pool) == (caller, roomy_pool)


def test_a_bug_that_needs_a_slow_copy_goes_with_instant_ones(engine_for):
    engine = engine_for("0.35.0", "sim")
    assert _weighed(engine, "loaded-requests-deadlock").instant_copies is False
    assert _weighed(engine, "forced-reset-fails-on-deferred-frees").instant_copies is True


def test_reports_put_the_worst_first_and_say_what_was_not_lifted():
    worst_first = [
        Impact("wrong output", "HTTP client", True, True),
        Impact("wrong output", "Python code", True, True),
        Impact("leak", "HTTP client", True, True),
        Impact("wrong output", "HTTP client", False, False),
    ]
    result = Result("0.35.0", "sim", "jamba")
    for number, each in enumerate(reversed(worst_first)):
        violation = Violation(Signature("no-crash", "exception", str(number)), "")
        result.findings.append(Finding(violation, Trace(()), impact=each))
    ordered = wording.worst_first(Outcome(result, 1, ""))
    assert [finding.impact for finding in ordered] == worst_first
    says_so = ["could not be lifted" in " ".join(wording.history(each)) for each in ordered]
    assert says_so == [False, False, False, True]


def test_the_readme_counts_the_fixtures():
    assert impact.HEADLINE.search(impact.README.read_text())[0] == impact.headline()


def test_the_findings_have_every_open_bug_the_worst_first():
    text = impact.README.with_name("reports").joinpath("findings.md").read_text()
    open_bugs = text.partition("## Fixed in V1")[0]
    rows = dict(re.findall(r"(?m)^\| \[(.*?)\](.*)", open_bugs))
    assert list(rows) == sorted(impact.BUGS, key=lambda name: (impact_of_fixture(name).rank, name))
    realistic = [rows[name] for name in rows if impact_of_fixture(name).is_realistic]
    unreported = sum("| none found" in row for row in realistic)
    assert f"{len(realistic)} hold at realistic settings, and for {unreported} of those" in text


@pytest.mark.parametrize("name", impact.OPEN)
def test_an_exported_script_keeps_the_fixture_s_sizes(name):
    case = case_with(Signature("progress", "stalled", ""), trace := impact.OPEN[name])
    source = next(short_scripts(case), None) or whole_script(case)
    given = {
        key.value: value.value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if isinstance(key, ast.Constant) and isinstance(value, ast.Constant)
    }
    sizes = {key: value for key, value in trace.engine.items() if type(value) is int}
    assert sizes.items() <= given.items()
