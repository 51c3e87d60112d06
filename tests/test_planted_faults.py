"""Each invariant is tripped by a fault planted in the real engine, and not without one."""

from pathlib import Path

import pytest

from conformance.engines import SettingsRefused
from conformance.observation.profile import Setup
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay
from conformance.search.search import Plan
from conformance.trace.model import INVARIANTS, Trace
from conformance.trace.ops import Abort, Add, Append, Prefix, Step
from conformance.trace.read import read_trace
from tests.faults.catalog import CONNECTOR_FAULTS, COSTLY_FAULTS, FAULTS
from tests.harness import IN_PROCESS, Counted, hunt, known_on

VERSION, MODEL = "0.34.0", "jamba"


def test_every_invariant_has_a_fault():
    faults = FAULTS | CONNECTOR_FAULTS | COSTLY_FAULTS
    assert {fault.invariant for fault in faults.values()} == set(INVARIANTS)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_named_and_shrunk(engine_for, name):
    fault = FAULTS[name]
    backend = "cpu" if fault.needs_runner else "sim"
    engine = engine_for(VERSION, backend, name)
    quarry = {name: lambda finding: finding.signature.invariant == fault.invariant}
    # Far more time than it takes: this is no measure of speed.
    finding = hunt(engine, MODEL, 1, 900, quarry, known=known_on(VERSION), **IN_PROCESS)[name]

    assert len(finding.trace.ops) <= 8
    assert finding.signature in [f.signature for f in replay(engine, finding.trace).result.findings]
    unchanged = engine_for(VERSION, backend)
    if fault.is_in_start_up:
        with pytest.raises(SettingsRefused, match="KV cache"):
            replay(unchanged, finding.trace)
    else:
        assert replay(unchanged, finding.trace).result.findings == []


@pytest.mark.parametrize(
    ("version", "backend", "model", "examples"),
    [
        ("0.34.0", "cpu", "jamba", 40),
        ("0.34.0", "cpu", "mamba", 20),
        ("0.35.0", "cpu", "mamba2", 20),
        ("0.35.0", "cpu", "nemotron-h", 20),
        ("0.35.0", "sim", "nemotron-h", 400),
        ("0.7.3", "cpu", "jamba", 100),
    ],
)
def test_a_clean_search_finds_nothing_new(engine_for, version, backend, model, examples):
    plan = Plan(model, 3600, seed=1, known=known_on(version))
    # A rare setting may first be drawn beside one that vLLM refuses.
    at_most = 4 * examples if examples >= 400 else 0
    result = Counted(engine_for(version, backend), plan, examples, at_most).run()
    assert [finding.signature for finding in result.findings if not finding.known_as] == []
    assert result.reached["ended: length"] > examples
    if at_most:
        assert [situation for situation, times in result.reached.items() if not times] == []


@pytest.mark.parametrize(("version", "backend"), [("0.34.0", "sim"), ("0.7.3", "cpu")])
def test_a_seed_decides_the_operations(engine_for, version, backend):
    def operations(seed):
        plan = Plan(MODEL, 3600, seed, known=known_on(version))
        search = Counted(engine_for(version, backend), plan, 30)
        search.run()
        return search.operations

    first = operations(5)
    engine_for(version, backend).stop()
    assert operations(5) == first
    assert operations(6) != first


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
    engine = engine_for(VERSION, "sim", name)
    small, large = (_first_in_a_pool_of(engine, blocks, 0) for blocks in (64, 5000))
    assert (large, bool(small)) == (small, bool(name))


def test_a_block_that_nothing_touched_is_read_at_intervals_and_after_the_drain(engine_for):
    engine = engine_for(VERSION, "sim", "idle-block-gains-a-reference")
    at_once, in_drain, in_time = (
        _first_in_a_pool_of(engine, *case) for case in ((64, 0), (5000, 0), (5000, 400))
    )
    assert at_once[0][:2] == in_drain[0][:2] == in_time[0][:2]
    assert at_once[1] < in_drain[1] < in_time[1] < 200


def test_a_session_may_hold_its_last_answers_draft_blocks_for_a_while(engine_for):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    settings = {"block_size": 4, "max_model_len": 79, "speculative_config": ngram}
    ops = (Add("d", 1, 4, resumable=True), Append("d", 13), Step(5))
    found = replay(engine_for(VERSION, "sim"), Trace(ops, settings, MODEL)).result.findings
    assert "bounded-hold" not in [finding.signature.invariant for finding in found]


@pytest.mark.parametrize("version", ["0.28.0", "0.35.0"])
def test_a_token_that_outlives_its_preemption_is_no_false_alarm(engine_for, version):
    """vLLM 0.26.0 gives that token twice."""
    trace = read_trace(Path(__file__).with_name("cases") / "token-given-twice.toml")
    result = replay(engine_for(version, "sim"), trace).result
    assert (result.findings, result.reached["preemption"]) == ([], 1)


@pytest.mark.parametrize("change", ["token-repeated", ""])
def test_every_token_is_checked_on_sim(engine_for, change):
    trace = Trace((Add("a", 5, 4),), {}, MODEL)
    found = replay(engine_for(VERSION, "sim", change), trace).result.findings
    assert ("wrong-token" in {finding.signature.kind for finding in found}) == bool(change)
