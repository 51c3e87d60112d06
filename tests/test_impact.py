"""Findings are lifted to sizes that CUDA accepts, and weighed by experiment."""

import ast

import pytest

from conformance.bugs.records import fixes
from conformance.check.violations import Signature, Violation
from conformance.export.short_script import short_scripts
from conformance.export.whole_script import whole_script
from conformance.findings.impact import Impact
from conformance.findings.results import Finding, Outcome, Result
from conformance.report import wording
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Pause, Prefix, ResetPrefixCache, Step
from conformance.trace.stretch import stretched
from conformance.triage.impact import as_served, impact_of_fixture
from conformance.triage.reduce import reduce
from conformance.triage.replays import weigh_new
from tests.harness import NEWEST, nightly
from tests.measure import findings, over_http
from tests.test_export import case_with

SMALL = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 2, "num_gpu_blocks_override": 64}


def _weighed(engine, name):
    done = replay(engine, trace := shipped_fixtures()[name])
    weigh_new(engine, done)
    return next(f.impact for f in done.result.findings if trace.expect.matches(f.signature))


def test_stretching_keeps_a_length_beside_the_edge_of_its_block():
    ops = (Add("a", 9, 2), Step(), Add("b", 11, 2, prefix=Prefix("a", 8)))
    trace = Trace(ops, {**SMALL, "max_num_batched_tokens": 8})
    first = next(stretched(trace, 4, 32, 4))
    assert first.ops == (Add("a", 33, 2), Step(), Add("b", 47, 2, prefix=Prefix("a", 32)))
    sizes = {"block_size": 16, "max_model_len": 128, "max_num_batched_tokens": 32}
    assert first.engine == SMALL | sizes


@pytest.mark.parametrize(("pinned", "block"), [({}, 16), ({"block_size": 4}, 4)])
def test_a_new_finding_is_saved_at_cuda_s_sizes_unless_others_are_pinned(engine_for, pinned, block):
    engine = engine_for(NEWEST, "sim")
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
        # No replay shows who can cause what takes a connector of ours, or two engines.
        ("failed-block-resumes-without-state", None, True),
        ("push-keeps-record-of-abort", None, True),
        ("priority-tie-preempts-the-oldest", "HTTP client", False),
    ],
)
def test_experiments_say_who_can_cause_it_and_in_what_pool(engine_for, name, caller, roomy_pool):
    for found in (_weighed(engine_for(NEWEST, "sim"), name), impact_of_fixture(name)):
        assert (found.caller, found.roomy_pool) == (caller, roomy_pool)


@pytest.mark.nightly
def test_a_reset_that_only_stands_for_other_traffic_takes_no_administrator(engine_for):
    assert _weighed(engine_for("0.35.0", "sim"), "sync-load-overdraws-pool").caller == "HTTP client"


def test_only_requests_and_hang_ups_are_left_to_an_http_client():
    ops = (Add("a", 5, 1, resumable=True, remote=4), Pause(), Step(), Abort("a", mid_step=True))
    left = (Add("a", 5, 1), Step(), Abort("a", mid_step=True, hang_up=True))
    assert as_served(Trace(ops)) == Trace(left, front="http")


@pytest.mark.parametrize(
    ("name", "version", "instant_copies"),
    [
        ("forced-reset-fails-on-deferred-frees", NEWEST, True),
        nightly("loaded-requests-deadlock", "0.35.0", False),
    ],
)
def test_a_bug_is_tried_with_instant_copies(engine_for, name, version, instant_copies):
    assert _weighed(engine_for(version, "sim"), name).instant_copies is instant_copies


@pytest.mark.parametrize(
    ("name", "backend", "harm"),
    [
        ("reported-partial-hit-raises", "sim", "crash"),
        nightly("unchunked-image-never-scheduled", "sim", "stall"),
        nightly("padded-prompt-keeps-its-drafts", "cpu", "wrong output"),
    ],
)
def test_a_client_of_a_real_server_suffers_until_the_fix(engine_for, name, backend, harm):
    engine, trace = engine_for(NEWEST, backend), shipped_fixtures()[name]
    assert over_http.suffered(engine, trace, fixes()[name].edits) == [harm, None]


def test_a_refused_request_is_an_error_of_the_experiment_and_no_harm():
    with pytest.raises(AssertionError, match="refused"):
        over_http.harm_in({"healthy": True, "calls": [{"status": 400}]})


@pytest.mark.parametrize(
    ("served", "roomy_pool", "is_material"),
    [
        ({"harm": "crash", "with_fix": None, "full_size": True}, False, True),
        ({"harm": "stall", "with_fix": None, "full_size": True}, True, True),
        ({"harm": "stall", "with_fix": None, "full_size": True}, False, False),
        ({"harm": "crash", "with_fix": None, "full_size": False}, True, False),
        ({"harm": "crash", "with_fix": "crash", "full_size": True}, True, False),
        ({"harm": None, "with_fix": None, "full_size": True}, True, False),
        ({"takes": "two engines"}, True, False),
    ],
)
def test_harm_is_material_only_on_all_the_evidence(served, roomy_pool, is_material):
    impact = Impact("crash", "HTTP client", True, True, roomy_pool)
    assert findings.is_material(served, impact) == is_material


def test_reports_put_the_worst_first_and_say_what_was_not_lifted():
    worst_first = [
        Impact("wrong output", "HTTP client", True, True),
        Impact("wrong output", "Python code", True, True),
        Impact("leak", "HTTP client", True, True),
        Impact("wrong output", "HTTP client", False, False),
    ]
    result = Result(NEWEST, "sim", "jamba")
    for number, each in enumerate(reversed(worst_first)):
        violation = Violation(Signature("no-crash", "exception", str(number)), "")
        result.findings.append(Finding(violation, Trace(()), impact=each))
    ordered = wording.worst_first(Outcome(result, 1, ""))
    assert [finding.impact for finding in ordered] == worst_first
    says_so = ["could not be lifted" in " ".join(wording.history(each)) for each in ordered]
    assert says_so == [False, False, False, True]


@pytest.mark.parametrize("name", findings.OPEN)
def test_an_exported_script_keeps_the_fixture_s_sizes(name):
    case = case_with(Signature("progress", "stalled", ""), trace := findings.OPEN[name])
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
