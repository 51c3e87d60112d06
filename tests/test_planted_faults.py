"""Each invariant is tripped by a fault planted in the real engine, and not without one."""

from pathlib import Path

import pytest

from conformance.check.invariants import INVARIANTS
from conformance.drive.setup import Setup
from conformance.errors import EngineError, SettingsRefused
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Append, Prefix, Step
from conformance.trace.read import read_trace
from tests.faults.catalog import NAMED_FAULTS
from tests.faults.connectors import IN_NIXL
from tests.faults.stored import ABSENT, FOLDER, backend_for, faults_of, invariants_of, path_of
from tests.harness import BEFORE_NEWEST, NEWEST, nightly

MODEL = "nemotron-h"
RELEASES = (NEWEST, *BEFORE_NEWEST)
PLANTED = [(version, name) for version in RELEASES for name in faults_of(version)]
_ONLY_WARN = ("cache-reuse", "fair-scheduling")


def _older_ones_nightly(cases):
    return [case if case[0] == NEWEST else nightly(*case) for case in cases]


def test_every_fault_has_a_trace_and_every_trace_has_a_fault():
    assert {path_of(name, version) for version, name in PLANTED} == set(FOLDER.rglob("*.toml"))


@pytest.mark.parametrize("version", RELEASES)
def test_every_invariant_has_a_fault(version):
    traces = [read_trace(path_of(name, version)) for name in faults_of(version)]
    assert {trace.expect.invariant for trace in traces} == set(INVARIANTS)


def test_each_trace_expects_the_invariant_that_the_catalog_names():
    for name in faults_of(NEWEST):
        expect = read_trace(path_of(name, NEWEST)).expect
        assert expect.invariant in (invariants_of(name) or INVARIANTS), name
        assert name not in IN_NIXL or expect.cause == IN_NIXL[name][2], name


@pytest.mark.parametrize(("version", "name"), _older_ones_nightly(PLANTED))
def test_a_stored_trace_shows_its_fault_and_is_clean_without_it(engine_for, version, name):
    trace = read_trace(path_of(name, version))
    backend = backend_for(name, trace)
    findings = replay(engine_for(version, backend, name), trace).result.findings
    severities = {finding.signature: finding.violation.severity for finding in findings}
    expected = (trace.expect.invariant, trace.expect.kind, trace.expect.cause)
    assert expected in severities
    if trace.expect.invariant in _ONLY_WARN:
        assert {(*each[:2], severity) for each, severity in severities.items()} == {
            (*expected[:2], "warning")
        }

    unchanged = engine_for(version, backend)
    if name in NAMED_FAULTS and NAMED_FAULTS[name].is_in_start_up:
        with pytest.raises(SettingsRefused, match="KV cache"):
            replay(unchanged, trace)
    else:
        assert replay(unchanged, trace).result.findings == []


@pytest.mark.parametrize(
    ("version", "name"),
    _older_ones_nightly((each, name) for name, versions in ABSENT.items() for each in versions),
)
def test_a_fault_that_is_listed_as_absent_cannot_be_planted(engine_for, version, name):
    with pytest.raises(EngineError, match=f"{name} cannot be planted"):
        replay(engine_for(version, "sim", name), Trace((), {}, MODEL))


def test_every_token_is_checked_on_sim(engine_for):
    trace = Trace((Add("a", 5, 4),), {}, MODEL)
    found = replay(engine_for(NEWEST, "sim", "token-repeated"), trace).result.findings
    assert "wrong-token" in {finding.signature.kind for finding in found}


def _first_in_a_pool_of(engine, blocks, steps_after):
    ops = (Add("a", 9, 9), Step(2), Add("b", 10, 9, prefix=Prefix("a", 9)), Step(6), Abort("b"))
    settings = {"block_size": 4, "max_model_len": 64, "enable_prefix_caching": True}
    engine.start(Setup(MODEL, "sync", settings | {"num_gpu_blocks_override": blocks}))
    (run := RemoteRun(engine)).play((*ops, *[Step()] * steps_after))
    run.drain()
    return next(((each, seen.transition) for each, seen in run.sightings.items()), None)


@pytest.mark.parametrize(
    "name", ["", "abort-keeps-blocks", "hit-takes-no-reference", "old-state-freed-twice"]
)
def test_a_pool_too_large_to_read_whole_shows_a_fault_as_soon(engine_for, name):
    engine = engine_for(NEWEST, "sim", name)
    small, large = (_first_in_a_pool_of(engine, blocks, 0) for blocks in (64, 5000))
    assert (large, bool(small)) == (small, bool(name))


def test_a_block_that_nothing_touched_is_read_at_intervals_and_after_the_drain(engine_for):
    engine = engine_for(NEWEST, "sim", "idle-block-gains-a-reference")
    at_once, in_drain, in_time = (
        _first_in_a_pool_of(engine, *case) for case in ((64, 0), (5000, 0), (5000, 400))
    )
    assert at_once[0][:2] == in_drain[0][:2] == in_time[0][:2]
    assert at_once[1] < in_drain[1] < in_time[1] < 200


def test_a_session_may_hold_its_last_answers_draft_blocks_for_a_while(engine_for):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    settings = {"block_size": 4, "max_model_len": 79, "speculative_config": ngram}
    ops = (Add("d", 1, 4, resumable=True), Append("d", 13), Step(5))
    found = replay(engine_for(NEWEST, "sim"), Trace(ops, settings, MODEL)).result.findings
    assert "bounded-hold" not in [finding.signature.invariant for finding in found]


@pytest.mark.parametrize("version", [NEWEST, nightly("0.28.0")])
def test_a_token_that_outlives_its_preemption_is_no_false_alarm(engine_for, version):
    """vLLM 0.26.0 gives that token twice."""
    trace = read_trace(Path(__file__).with_name("cases") / "token-given-twice.toml")
    result = replay(engine_for(version, "sim"), trace).result
    assert (result.findings, result.reached["preemption"]) == ([], 1)
