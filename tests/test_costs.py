"""What the same requests cost on a build and on its baseline."""

from collections import Counter
from dataclasses import replace
from math import inf

import pytest
from conformance.run.request_costs import Cost, exceeds, totals
from conformance.triage.costs import CHEAPER, COMPARED, COSTLIER, LEFT_OUT, Costs

from conformance.run.remote import RemoteRun
from conformance.run.replay import replay, start_for
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import Expect, Trace
from conformance.trace.ops import Add, Finish, Prefix, Step
from conformance.triage.known import known_for
from conformance.triage.replays import compare_costs
from tests.changed import baseline_of
from tests.faults.catalog import patch_for
from tests.harness import NEWEST

VERSION = NEWEST
# No invariant knows the order that cache-aware admission should choose.
FAULT = "cached-prefix-does-not-go-first"
_PINNED = {"cache_aware_admission_window": 4, "cache_aware_admission_threshold": 0.0}
_PINNED |= {"enable_prefix_caching": True, "scheduling_policy": "fcfs", "max_num_seqs": 1}
_PINNED |= {"tensor_parallel_size": 1}
_SIZES = {"block_size": 4, "max_model_len": 32, "max_num_batched_tokens": 32}
_SIZES |= {"async_scheduling": False, "num_gpu_blocks_override": 9}
_FIRST = Add("a", 20, 1), Finish("a")
# In order of arrival, "b" evicts the prefix that "c" came for.
_EVICTS = Trace(
    (*_FIRST, Add("b", 31, 1), Add("c", 21, 1, prefix=Prefix("a", 20))), _PINNED | _SIZES, "llama"
)


def test_only_the_requests_that_both_builds_served_are_counted():
    here = {"a": Cost(1, 10, 3), "b": Cost(0, 5, 2), "only here": Cost(9, 9, 9)}
    assert totals(here, {"a": Cost(0, 8, 3), "b": Cost(0, 5, 1)}) == [(1, 15, 5), (0, 13, 4)]
    assert totals(here, {}) == [(0, 0, 0)] * 2


@pytest.mark.parametrize(
    ("other", "is_less"), [((0, 8, 3), True), ((0, 9, 3), False), ((0, 8, 4), False)]
)
def test_a_trade_of_one_cost_for_another_is_not_costlier(other, is_less):
    assert exceeds(Cost(0, 9, 3), Cost(*other)) == is_less


@pytest.fixture
def builds(engine_for):
    engine = engine_for(VERSION, "sim")
    return engine, baseline_of(engine)


def _compared(builds, *traces, reached=(), seconds=3600):
    engine, baseline = builds
    costs, reached = Costs(engine, baseline), Counter(dict(reached))
    for trace in traces:
        start_for(engine, trace)
        (run := RemoteRun(engine)).play(trace.ops)
        costs.note(run)
    finding = costs.compare(reached, seconds)
    return finding, [reached[each] for each in (COMPARED, COSTLIER, CHEAPER, LEFT_OUT)]


def test_a_change_that_mostly_saves_is_no_finding(builds):
    builds[0].patch(patch_for(FAULT))
    idle = Trace((*_FIRST, Step()), _EVICTS.engine, "llama")
    finding, counts = _compared(builds, _EVICTS, idle)
    assert (finding.violation.message, counts) == (
        'computed tokens of "c": 21, and 1 on the baseline',
        [2, 1, 0, 0],
    )
    assert _compared(builds, _EVICTS, reached={CHEAPER: 1})[0] is None


def test_examples_that_the_baseline_had_no_time_for_are_counted(builds):
    builds[0].patch(patch_for(FAULT))
    assert _compared(builds, _EVICTS, _EVICTS, seconds=0) == (None, [0, 0, 0, 2])


@pytest.mark.parametrize("change", ["", FAULT])
def test_a_search_warns_of_a_cost_that_no_invariant_knows(builds, change):
    engine, baseline = builds
    engine.patch(patch_for(change))
    plan = Plan(
        "llama",
        inf,
        1,
        _PINNED,
        "sync",
        known_for(VERSION),
        2,
        earlier=(_EVICTS,),
        transitions=200,
    )
    result = Search(engine, plan, baseline=baseline).run()
    new = [finding for finding in result.findings if finding.is_new]
    assert result.reached[COMPARED] > 1
    assert [(f.signature.kind, f.status, f.fails(strict=False)) for f in new] == [
        ("costlier", "introduced", False)
    ] * bool(change)
    assert bool(result.reached[COSTLIER] + result.reached[CHEAPER]) == bool(change)


@pytest.mark.parametrize("change", ["", FAULT])
def test_a_replay_compares_its_one_trace(builds, change):
    engine, baseline = builds
    engine.patch(patch_for(change))
    expect = Expect("cache-reuse", "costlier", "more computed tokens than on the baseline")
    done = replay(engine, replace(_EVICTS, expect=expect))
    compare_costs(baseline, engine, done, known_for(VERSION))
    assert (done.reproduces, done.fails(strict=True)) == (bool(change),) * 2
    assert not done.fails(strict=False)
