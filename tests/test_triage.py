"""A finding is known by evidence, and a regression that resembles a known bug is new."""

from dataclasses import replace
from math import inf
from pathlib import Path

import pytest

from conformance.engines.edits import Edit
from conformance.findings.results import BY_NEEDS_ALONE, KnownEntry, Result
from conformance.findings.violations import Signature
from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.run.record import Sighting
from conformance.run.replay import replay
from conformance.search.search import Plan, Search
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Finish, ResetPrefixCache, Step
from conformance.trace.read import read_trace
from conformance.triage import docket
from conformance.triage.docket import Docket
from conformance.triage.evidence import FIXES, Judge
from conformance.triage.known import Known, known_for
from conformance.triage.needs import traits
from conformance.triage.replays import judge, weigh_new
from conformance.triage.shrink import NOT_AGAIN
from tests.faults.catalog import patch_for
from tests.faults.lookalikes import LOOKALIKES
from tests.harness import command_json, known_on
from tests.test_suite import suite

VERSION, CASES = "0.35.0", Path(__file__).with_name("cases")
KNOWN = known_for(VERSION)
PARENT = "parallel-sampling-abort-keeps-parent"
HIDDEN = {"hidden-parent-leak": PARENT, "hidden-full-pool": "sync-load-overdraws-pool"}


def signature_of(fixture):
    expect = shipped_fixtures()[fixture].expect
    return Signature(expect.invariant, expect.kind, expect.cause)


def judged(engine, trace, fixture, known=KNOWN):
    done = replay(engine, trace)
    judge(engine, done, known, done.result.findings)
    return next((f for f in done.result.findings if f.signature == signature_of(fixture)), None)


@pytest.mark.parametrize("fixture", LOOKALIKES)
def test_a_regression_is_new_though_the_bug_that_it_resembles_fires_first(
    engine_for, monkeypatch, fixture
):
    engine, real = engine_for(VERSION, "sim", f"like {fixture}"), shipped_fixtures()[fixture]
    # Every sighting is judged, so that a slow machine tests as much as a fast one.
    monkeypatch.setattr(docket, "_SHARE", 100.0)
    monkeypatch.setattr(docket, "_SECONDS_BETWEEN", 3.0)

    def it(search):
        return next(
            (f for f in search.result.findings if f.signature == signature_of(fixture)), None
        )

    def stop_once_new(search):
        search.is_over = bool(it(search) and it(search).is_new)

    pinned = {**LOOKALIKES[fixture].pinned, "tensor_parallel_size": 1}
    plan = Plan("nemotron-h", inf, 1, pinned, "sync", KNOWN, 0, earlier=(real,), transitions=25_000)
    search = Search(engine, plan, stop_once_new)
    search.run()
    found = it(search)
    assert (found.is_new, found.first_seen_s) == (True, 0)
    assert f"It has the signature of {fixture}, but" in found.evidence
    assert judged(engine, found.trace, fixture).is_new


@pytest.mark.parametrize("case", HIDDEN)
def test_a_hidden_regression_is_new_in_a_replay_and_its_trace_is_clean_without(engine_for, case):
    trace, fixture = read_trace(CASES / f"{case}.toml"), HIDDEN[case]
    assert replay(engine_for(VERSION, "sim"), trace).result.findings == []
    engine = engine_for(VERSION, "sim", f"like {fixture}")
    assert judged(engine, trace, fixture).is_new
    real = judged(engine, shipped_fixtures()[fixture], fixture)
    if fixture == PARENT:
        # With its abort taken away the request finishes, and so meets the regression.
        assert real.evidence.endswith("but shows without abort.")
    else:
        assert real.known_as == fixture


def test_a_hidden_regression_fails_fuzz_and_shrinks_away_from_the_known_bug(engine_for, tmp_path):
    flags = (f"--vllm={VERSION}", "--backend=sim", "--front=sync", "--workers=1", "--seed=1")
    search = ("--transitions=3000", "--shrink-time=20s", "--engine=tensor_parallel_size=1")
    patch = patch_for(f"like {PARENT}")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path, patch=patch)
    (found,) = (each for each in result["findings"] if not each["known"])
    assert (status, result["verdict"], found["needs"]) == (1, "failed", ["add.n"])
    trace = read_trace(tmp_path / found["trace"])
    assert replay(engine_for(VERSION, "sim"), trace).result.findings == []


@pytest.mark.vllm
def test_a_hidden_regression_fails_the_suite(tmp_path):
    arguments = f"--vllm-release={VERSION} --vllm-backend=sim --vllm-shards=1 -k test_search"
    patch = {PATCH_VARIABLE: patch_for("like sync-load-overdraws-pool")}
    done, outcomes = suite(tmp_path, f"{arguments} --vllm-time=1h --vllm-transitions=1500", **patch)
    assert outcomes == {"failure": 1}
    assert "It has the signature of sync-load-overdraws-pool, but has no kv_offl" in done.stdout


@pytest.mark.parametrize(
    ("case", "fixture"),
    [
        ("outlives-fix-preemption", "resume-from-unwritten-state"),
        ("victims-block-was-once-loaded", "resume-from-unwritten-state"),
        ("outlives-fix-session", "session-resumes-past-stop-token"),
        ("deadlock-returns-by-loading", "loaded-requests-deadlock"),
        ("deadlock-hides-another-error", "sessions-deadlock-on-held-blocks"),
        ("session-row-under-priority", "load-takes-sessions-row-sim"),
    ],
)
def test_another_trace_of_a_known_bug_is_known(engine_for, case, fixture):
    engine, trace = engine_for(VERSION, "sim"), read_trace(CASES / f"{case}.toml")
    found = judged(engine, trace, fixture)
    assert (found.known_as, "passes with its fix" in found.evidence) == (fixture, True)
    assert judged(engine, trace, fixture, Known()), "the fix has outlived its engine"


def test_two_known_bugs_in_one_trace_are_known(engine_for):
    ops = (Add("a", 1, 1, resumable=True), Add("b", 1, 2), Step(2), ResetPrefixCache(force=True))
    settings = {"block_size": 4, "enable_prefix_caching": True, "kv_offloading_size": 0.00025}
    fixture, trace = "forced-reset-fails-on-session", Trace(ops, settings, "nemotron-h")
    assert judged(engine_for(VERSION, "sim", f"fix {fixture}"), trace, fixture, Known())
    assert judged(engine_for(VERSION, "sim"), trace, fixture).known_as == fixture


def test_where_a_fix_does_not_apply_the_needs_decide_and_it_says_so(engine_for, monkeypatch):
    moved = FIXES[PARENT]._replace(edits=(Edit(FIXES[PARENT].edits[0].function, "gone", ""),))
    monkeypatch.setitem(FIXES, PARENT, moved)
    found = judged(engine_for(VERSION, "sim"), shipped_fixtures()[PARENT], PARENT)
    assert (found.known_as, found.evidence.startswith(BY_NEEDS_ALONE)) == (PARENT, True)

    needless_abort = Trace((Abort("z"), Add("a", 3, 2, n=2), Finish("a")), {}, "nemotron-h")
    found = judged(engine_for(VERSION, "sim", f"like {PARENT}"), needless_abort, PARENT)
    assert (found.known_as, "shows without abort" in found.evidence) == (None, True)


def test_a_fix_never_undoes_a_change_that_was_made_in_memory(engine_for, tmp_path):
    engine = engine_for(VERSION, "sim")
    (patch := tmp_path / "theirs.py").write_text(
        "from vllm.v1.engine.output_processor import OutputProcessor as P\n"
        "code = P.abort_requests.__code__\n"
        "P.abort_requests.__code__ = code.replace(co_consts=(*code.co_consts, 'changed'))\n"
    )
    engine.patch(str(patch))
    with engine.throwaway():
        assert "differs from its file" in engine.fix(FIXES[PARENT].edits)


def test_a_users_entry_goes_by_signature_alone(engine_for):
    known = known_for(VERSION, [KnownEntry(signature_of(PARENT), "ours")])
    trace = read_trace(CASES / "hidden-parent-leak.toml")
    engine = engine_for(VERSION, "sim", f"like {PARENT}")
    assert judged(engine, trace, PARENT, known).known_as == "ours"


def test_a_sighting_that_replays_replaces_one_that_does_not(engine_for):
    engine = engine_for(VERSION, "sim", "abort-not-reported")
    real = Trace((Add("a", 3, 4), Step(), Abort("a")), {"max_model_len": 32}, "nemotron-h")
    sighting = Sighting(replay(engine, real).result.findings[0].violation)
    result = Result(VERSION, "sim", "nemotron-h")
    noted = Docket(engine, result, Known(), {}, 30, None, lambda _: None)
    noted.note(sighting, replace(real, ops=real.ops[:2]))
    (found,) = result.findings
    assert found.confirmation == NOT_AGAIN
    noted.note(sighting, real)
    assert (found.confirmation, found.count, found.needs) == (None, 2, ("abort",))


def test_needs_are_found_by_taking_each_trait_away(engine_for):
    engine = engine_for(VERSION, "sim")
    done = replay(engine, shipped_fixtures()["session-resumes-past-stop-token"])
    weigh_new(engine, done)
    assert "pool pressure" in traits(done.trace)
    assert done.result.findings[0].needs == ("add.resumable", "add.stop_after", "append")


def _searched_after(engine, trace, known=KNOWN):
    plan = Plan("llama", inf, 1, known=known, shrink_seconds=0, earlier=(trace,), transitions=0)
    return Search(engine, plan).run().findings


def test_a_known_stall_is_known_in_other_company(engine_for):
    engine, trace = engine_for(VERSION, "sim"), read_trace(CASES / "stall-as-livelock.toml")
    # With no other bug that has its signature, and with one that it outlives.
    alone = replace(KNOWN, candidates=dict(KNOWN.candidates))
    del alone.candidates[signature_of("priority-tie-preempts-the-oldest")]
    for known in (alone, KNOWN):
        (found,) = _searched_after(engine, trace, known)
        assert (found.signature.kind, found.known_as) == (
            "livelock",
            "unsplit-image-outgrows-chunk",
        )
        assert found.evidence.startswith("Its signature is not that bug's")


def test_a_stall_that_no_other_bug_s_fix_cures_is_new(engine_for):
    trace = read_trace(CASES / "stall-as-livelock.toml")
    others = {
        signature: tuple(name for name in names if name != "unsplit-image-outgrows-chunk")
        for signature, names in KNOWN.candidates.items()
    }
    (found,) = _searched_after(engine_for(VERSION, "sim"), trace, replace(KNOWN, candidates=others))
    assert found.is_new


def test_a_trace_with_both_of_two_needs_that_each_suffice_is_known(engine_for):
    fixture = shipped_fixtures()["unsplit-image-outgrows-scheduled-tokens"]
    add, *steps = fixture.ops
    limits = fixture.engine | {"long_prefill_token_threshold": 16}
    trace = replace(fixture, ops=(replace(add, count=2), *steps), engine=limits, expect=None)
    engine = engine_for("0.35.0", "sim")
    (finding,) = replay(engine, trace).result.findings
    with engine.throwaway():
        ruling = Judge(engine, known_on("0.35.0")).rule(finding.signature, trace)
    assert ruling.known_as.startswith("unsplit-image-outgrows")
