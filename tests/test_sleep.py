"""Pauses that clear the caches, sleeping and waking, and a hang-up inside an add."""

import pytest

from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Finish, Pause, Prefix, Resume, Step
from conformance.triage.evidence import Judge
from conformance.triage.needs import traits
from tests.harness import NEWEST, known_on
from tests.test_requests import MODEL, SETTINGS, result_of

AHEAD = SETTINGS | {"async_scheduling": True}
TEXT = Prefix("text", 20)


def around(pause):
    before = Add("old", 20, 1, prefix=TEXT), Finish("old"), Add("running", 5, 9), Step(3)
    return *before, pause, Add("new", 20, 2, prefix=TEXT), Resume()


@pytest.mark.parametrize("how", ["clear_cache", "sleep"])
@pytest.mark.parametrize(
    ("backend", "front", "mode"),
    [("cpu", "sync", "keep"), *(("sim", "async", mode) for mode in ("keep", "wait", "abort"))],
)
def test_nothing_cached_outlives_the_pause(engine_for, backend, front, mode, how):
    ops = around(Pause(mode, **{how: True}))
    result = result_of(engine_for(NEWEST, backend), *ops, front=front, settings=AHEAD)
    assert result.findings == []
    assert result.reached[f"pause: {how}, with requests live"] == 1
    assert "prefix cache hit" not in result.reached


def test_a_hit_on_what_was_cached_before_a_sleep_is_found(engine_for):
    engine, ops = engine_for(NEWEST, "sim", "reset-forgets-nothing"), around(Pause(sleep=True))
    (found,) = result_of(engine, *ops, front="async", model="llama", settings=AHEAD).findings
    assert found.signature.cause == "prefix hit: attention block cached before a reset"


@pytest.mark.parametrize("front", ["sync", "async"])
def test_a_known_fault_of_a_forced_reset_is_known_in_a_pause_too(engine_for, front):
    ops = Add("a", 1, 1, resumable=True), Finish("a"), Add("b", 1, 9), Step(2), Pause(sleep=True)
    engine, trace = engine_for(NEWEST, "sim"), Trace(ops, AHEAD, MODEL, front=front)
    (found,) = replay(engine, trace).result.findings
    with engine.throwaway():
        ruling = Judge(engine, known_on(NEWEST)).rule(found.signature, trace)
    assert ruling.known_as == "forced-reset-fails-on-session"


def test_a_pause_that_clears_counts_as_a_forced_reset():
    without = traits(Trace((Pause("wait", sleep=True),), {}))["reset_prefix_cache.force"]
    assert without.ops == (Pause("wait"),)


SORTS = [{}, {"n": 2}, {"resumable": True}]


@pytest.mark.parametrize("sort", SORTS)
def test_a_client_may_hang_up_at_any_turn_of_its_add(engine_for, sort):
    ops = [Add("a", 5, 9, hang_up_after=turns, **sort) for turns in range(5)]
    result = result_of(engine_for(NEWEST, "sim"), *ops, front="async")
    assert result.findings == []
    assert result.reached["hang-up: in an add"] == 5


def test_a_hang_up_in_an_add_that_aborts_nothing_is_found(engine_for):
    engine = engine_for(NEWEST, "sim", "hang-up-never-aborts")
    (found,) = result_of(engine, Add("a", 5, 9, hang_up_after=1), front="async").findings
    assert found.signature.cause == "hang-up in an add: still in the scheduler"
