"""`diff`: the same traces on a build and on its baseline."""

from dataclasses import replace
from math import inf

import pytest

from conformance.bugs.records import fixes
from conformance.findings.results import COMPARED
from conformance.run.transcript import Moment, Transcript
from conformance.search.comparison import Comparison
from conformance.search.plan import Plan
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Finish, Prefix
from conformance.trace.read import read_trace
from conformance.triage.baseline import Baseline
from conformance.triage.differences import Differ
from tests import trees
from tests.faults.catalog import patch_for
from tests.harness import IN_PROCESS, NEWEST, command, command_json, engine_on

_WINDOW = {"cache_aware_admission_window": 4, "cache_aware_admission_threshold": 0.0}
_SIZES = {"block_size": 4, "max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 1}
_SIZES |= {"async_scheduling": False, "num_gpu_blocks_override": 9}
# In order of arrival, "b" evicts the prefix that "c" came for.
_EVICTS = Trace(
    (Add("a", 20, 1), Finish("a"), Add("b", 31, 1), Add("c", 21, 1, prefix=Prefix("a", 20))),
    _WINDOW | _SIZES,
    "llama",
)


def _seen(*parts, findings=()):
    return Transcript([Moment(place, each) for place, each in enumerate(parts, 1)], list(findings))


def _kinds(differ, here, there):
    return [each.what for each in differ.between(here, there)]


def test_a_difference_is_named_by_its_path_and_a_field_of_one_build_is_none():
    here = _seen({"output": [{"text": "a", "cached": 4, "added_field": 1}]})
    assert _kinds(Differ(), here, _seen({"output": [{"text": "a", "cached": 0}]})) == [
        "output.cached"
    ]


def test_nothing_is_compared_once_two_builds_take_different_courses():
    here, there = (_seen({"work": [n]}, {"output": [{"text": n}]}) for n in (1, 2))
    assert _kinds(Differ(), here, there) == ["work"]


def test_a_time_varies_by_itself_and_its_sign_still_counts():
    differ, (slow, fast, negative) = (
        Differ(),
        (_seen({"output": [{"seconds": each}]}) for each in (2.0, 1.0, -1.0)),
    )
    assert differ.learn(slow, fast)
    assert (_kinds(differ, slow, fast), _kinds(differ, slow, negative)) == ([], ["output.seconds"])


def test_a_decision_is_never_learnt_to_vary():
    differ, (one, other) = Differ(), (_seen({"work": [n]}) for n in (1, 2))
    assert not differ.learn(one, other)
    assert _kinds(differ, one, other) == ["work"]


@pytest.fixture(scope="module")
def compared():
    with engine_on(NEWEST, "sim", is_shown=True) as engine:
        baseline = Baseline(engine.target, engine)

        def compare(change, transitions, *earlier):
            engine.patch(patch_for(change))
            plan = Plan("llama", inf, 1, shrink_seconds=3, earlier=earlier, **IN_PROCESS)
            plan = replace(plan, transitions=transitions)
            return Comparison(engine, plan, lambda _: None, baseline).run()

        yield compare


@pytest.mark.vllm
def test_a_build_does_not_differ_from_itself(compared):
    result = compared("", 1500)
    assert result.differences == []
    assert result.reached[COMPARED] > 1000


@pytest.mark.vllm
def test_a_change_that_breaks_no_invariant_differs(compared):
    (difference,) = compared("cached-prefix-does-not-go-first", 0, _EVICTS).differences
    assert difference.what.startswith("work.")


@pytest.mark.vllm
def test_a_search_meets_a_wrong_count_and_shrinks_it(compared):
    found = compared("usage-counts-the-null-block", 1500).differences
    assert min(len(each.trace.ops) for each in found if "usage" in each.what) <= 3


@pytest.mark.vllm
def test_the_difference_that_a_fix_makes_is_its_regression_test(tmp_path):
    tree, name = trees.copy_of(NEWEST, tmp_path / "tree"), "session-queues-for-negative-time"
    trees.change(tree, *fixes()[name].edits)
    flags = (f"--vllm={tree}", f"--baseline={NEWEST}", "--backend=sim", "--shrink-time=1s")
    status, result = command_json("diff", name, *flags, cwd=tmp_path)
    assert (status, result["verdict"]) == (1, "differs")
    first = result["differences"][0]
    assert "queued" in first["what"] and first["here"] != first["baseline"]
    assert read_trace(tmp_path / first["trace"]).ops[0].resumable


def test_diff_needs_a_baseline():
    done = command("diff")
    assert (done.returncode, "--baseline" in done.stderr) == (2, True)
