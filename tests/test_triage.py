"""A finding is known by evidence, and a regression that resembles a known bug is new."""

import time
from dataclasses import replace
from math import inf
from pathlib import Path

import pytest

from conformance.bugs.records import fixes
from conformance.check.violations import Signature
from conformance.findings.results import KnownEntry, Result
from conformance.patching.edits import Edit
from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.run.record import Sighting
from conformance.run.replay import replay
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, ResetPrefixCache, Step
from conformance.trace.read import read_trace
from conformance.triage import sightings
from conformance.triage.evidence import Judge
from conformance.triage.known import Known, known_for
from conformance.triage.needs import traits
from conformance.triage.replays import judge, weigh_new
from conformance.triage.shrink import NOT_AGAIN
from conformance.triage.sightings import SightingTriage
from tests.changed import PARENT, aborted, change, parent_fixed_for
from tests.faults.catalog import patch_for
from tests.faults.lookalikes import LOOKALIKES, RELEASE
from tests.harness import NEWEST, command_json, nightly
from tests.test_suite import suite

VERSION, CASES = NEWEST, Path(__file__).with_name("cases")
KNOWN = known_for(VERSION)


def signature_of(fixture):
    expect = shipped_fixtures()[fixture].expect
    return Signature(expect.invariant, expect.kind, expect.cause)


def judged(engine, trace, fixture, known=None):
    done = replay(engine, trace)
    judge(engine, done, known or known_for(engine.build.version), done.result.findings)
    return next((f for f in done.result.findings if f.signature == signature_of(fixture)), None)


@pytest.mark.nightly
@pytest.mark.parametrize("fixture", LOOKALIKES)
def test_a_regression_is_new_though_the_bug_that_it_resembles_fires_first(
    engine_for, monkeypatch, fixture
):
    engine, real = engine_for(RELEASE, "sim", f"like {fixture}"), shipped_fixtures()[fixture]
    known = known_for(RELEASE)
    # Every sighting is judged.
    monkeypatch.setattr(sightings, "_SHARE", 100.0)
    monkeypatch.setattr(sightings, "_LEAST_FOR_A_ROUND", 100.0)

    def it(search):
        return next(
            (f for f in search.result.findings if f.signature == signature_of(fixture)), None
        )

    def stop_once_new(search):
        search.is_over = bool(it(search) and it(search).is_new)

    pinned = {**LOOKALIKES[fixture].pinned, "tensor_parallel_size": 1}
    plan = Plan("nemotron-h", inf, 1, pinned, "sync", known, 0, earlier=(real,), transitions=25_000)
    search = Search(engine, plan, stop_once_new)
    search.run()
    found = it(search)
    assert (found.is_new, found.first_seen_s) == (True, 0)
    assert f"It has the signature of {fixture}, but" in found.evidence
    assert judged(engine, found.trace, fixture).is_new


@pytest.mark.parametrize(
    ("version", "case", "fixture"),
    [
        (VERSION, "hidden-parent-leak", PARENT),
        nightly("0.35.0", "hidden-full-pool", "sync-load-overdraws-pool"),
    ],
)
def test_a_hidden_regression_is_new_in_a_replay_and_its_trace_is_clean_without(
    engine_for, version, case, fixture
):
    trace = read_trace(CASES / f"{case}.toml")
    assert replay(engine_for(version, "sim"), trace).result.findings == []
    engine = engine_for(version, "sim", f"like {fixture}")
    assert judged(engine, trace, fixture).is_new
    real = judged(engine, shipped_fixtures()[fixture], fixture)
    if fixture == PARENT:
        # With its abort taken away the request finishes, and so meets the regression.
        assert real.evidence.endswith("but shows without abort.")
    else:
        assert real.known_as == fixture


@pytest.mark.nightly
def test_a_hidden_regression_fails_fuzz_and_shrinks_away_from_the_known_bug(engine_for, tmp_path):
    flags = (f"--vllm={VERSION}", "--backend=sim", "--front=sync", "--workers=1", "--seed=1")
    search = ("--transitions=3000", "--shrink-time=20s", "--engine=tensor_parallel_size=1")
    patch = patch_for(f"like {PARENT}")
    status, result = command_json("fuzz", *flags, *search, cwd=tmp_path, patch=patch)
    (found,) = (each for each in result["findings"] if not each["known"])
    assert (status, result["verdict"], found["needs"]) == (1, "failed", ["add.n"])
    trace = read_trace(tmp_path / found["trace"])
    assert replay(engine_for(VERSION, "sim"), trace).result.findings == []


@pytest.mark.nightly
@pytest.mark.vllm
def test_a_hidden_regression_fails_the_suite(tmp_path):
    arguments = f"--vllm-release={RELEASE} --vllm-backend=sim --vllm-shards=1 -k test_search"
    patch = {PATCH_VARIABLE: patch_for("like sync-load-overdraws-pool")}
    done, outcomes = suite(tmp_path, f"{arguments} --vllm-time=1h --vllm-transitions=1500", **patch)
    assert outcomes == {"failure": 1}
    assert "It has the signature of sync-load-overdraws-pool, but has no kv_offl" in done.stdout


@pytest.mark.parametrize(
    ("version", "case", "fixture"),
    [
        nightly("0.35.0", "outlives-fix-preemption", "resume-from-unwritten-state"),
        (VERSION, "victims-block-was-once-loaded", "resume-from-unwritten-state"),
        (VERSION, "outlives-fix-session", "session-resumes-past-stop-token"),
        nightly("0.35.0", "deadlock-returns-by-loading", "loaded-requests-deadlock"),
        (VERSION, "deadlock-hides-another-error", "sessions-deadlock-on-held-blocks"),
        nightly("0.35.0", "session-row-under-priority", "load-takes-sessions-row-sim"),
    ],
)
def test_another_trace_of_a_known_bug_is_known(engine_for, version, case, fixture):
    engine, trace = engine_for(version, "sim"), read_trace(CASES / f"{case}.toml")
    found = judged(engine, trace, fixture)
    assert (found.known_as, "passes with its fix" in found.evidence) == (fixture, True)
    assert judged(engine, trace, fixture, Known()), "the fix has outlived its engine"


def test_a_known_bug_in_other_company_may_have_either_of_two_needs(engine_for):
    engine = engine_for(VERSION, "sim")
    done = replay(engine, read_trace(CASES / "image-outgrows-either-limit.toml"))
    judge(engine, done, KNOWN, done.result.findings)
    (found,) = done.result.findings
    assert (found.signature.kind, found.known_as) == ("livelock", "unsplit-image-outgrows-chunk")


def test_two_known_bugs_in_one_trace_are_known(engine_for):
    ops = (Add("a", 1, 1, resumable=True), Add("b", 1, 2), Step(2), ResetPrefixCache(force=True))
    settings = {"block_size": 4, "enable_prefix_caching": True, "kv_offloading_size": 0.00025}
    fixture, trace = "forced-reset-fails-on-session", Trace(ops, settings, "nemotron-h")
    assert judged(engine_for(VERSION, "sim", f"fix {fixture}"), trace, fixture, Known())
    assert judged(engine_for(VERSION, "sim"), trace, fixture).known_as == fixture


def test_a_bug_whose_fix_does_not_apply_is_not_known_by_its_needs(engine_for, monkeypatch):
    moved = fixes()[PARENT]._replace(edits=(Edit(fixes()[PARENT].edits[0].function, "gone", ""),))
    monkeypatch.setitem(fixes(), PARENT, moved)
    found = judged(engine_for(VERSION, "sim"), shipped_fixtures()[PARENT], PARENT)
    assert (found.is_new, "fix does not apply to this build" in found.evidence) == (True, True)


def test_a_bug_whose_fixture_passes_is_no_candidate(engine_for, tmp_path):
    engine = engine_for(VERSION, "sim")
    assert judged(engine, aborted(children=3), PARENT).known_as == PARENT
    change(engine, tmp_path, parent_fixed_for(children=2))
    found = judged(engine, aborted(children=3), PARENT)
    assert found.is_new
    assert found.evidence.endswith("but that fixture passes on this build.")


def test_a_change_to_schedule_leaves_its_bugs_their_fixes(engine_for, tmp_path):
    engine = engine_for(VERSION, "sim")
    (patch := tmp_path / "theirs.py").write_text(
        "import inspect\n"
        "from vllm.v1.core.sched import scheduler as module\n"
        "text = inspect.getsource(module).replace('scheduled_timestamp', 'began')\n"
        "exec(compile(text, module.__file__, 'exec'), made := dict(vars(module)))\n"
        "schedule = inspect.unwrap(module.Scheduler.schedule)\n"
        "schedule.__code__ = inspect.unwrap(made['Scheduler'].schedule).__code__\n"
    )
    engine.patch(str(patch))
    names = {name for each in KNOWN.candidates.values() for name in each}
    in_it = [n for n in names if any(e.function.endswith("r.schedule") for e in fixes()[n].edits)]
    with engine.throwaway():
        assert {engine.fix(fixes()[name].edits) for name in in_it} == {None}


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
    noted = SightingTriage(engine, result, Known(), {}, 30, None, lambda _: None)
    noted.note(sighting, replace(real, ops=real.ops[:2]))
    (found,) = result.findings
    assert found.confirmation == NOT_AGAIN
    noted.note(sighting, real)
    assert (found.confirmation, found.count, found.needs) == (None, 2, ("abort",))


def test_a_sighting_is_unjudged_until_a_trace_of_it_has_been_replayed(engine_for):
    engine, real = engine_for(VERSION, "sim"), aborted(children=2)
    sighting = Sighting(replay(engine, real).result.findings[0].violation)
    result = Result(VERSION, "sim", "llama")
    noted = SightingTriage(engine, result, KNOWN, {}, 0, None, lambda _: None)
    # This has the bug's needs, and passes with its fix, as it does without.
    noted.note(sighting, replace(real, ops=(real.ops[0], Abort("z"))))
    (found,) = result.findings
    assert (found.is_unjudged, found.is_new, found.known_as) == (True, False, None)
    noted.judge_sightings(is_last=True)
    assert (found.is_unjudged, found.confirmation) == (True, NOT_AGAIN)
    noted.note(sighting, real)
    noted.judge_sightings(is_last=True)
    assert (found.is_unjudged, found.confirmation, found.known_as) == (False, None, PARENT)


def test_a_search_finds_the_same_on_a_machine_that_seems_far_slower(engine_for, monkeypatch):
    engine = engine_for(VERSION, "sim", f"like {PARENT}")
    monkeypatch.setattr(sightings, "_LEAST_FOR_A_ROUND", 0.05)
    pinned = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
    earlier = tuple(
        read_trace(CASES / f"{n}.toml") for n in ("hidden-parent-leak", "outlives-fix-session")
    )
    plan = Plan("llama", inf, 1, pinned, "sync", KNOWN, 2, earlier=earlier, transitions=1200)

    def found():
        engine.discard()
        findings = Search(engine, plan).run().findings
        return [(f.signature, f.trace, f.known_as, f.count, f.checked, f.impact) for f in findings]

    usual, clock = found(), time.monotonic
    assert any(checked for *_, checked, _ in usual)
    assert any(impact and not known_as for _, _, known_as, *_, impact in usual)
    monkeypatch.setattr(time, "monotonic", lambda: 1000 * clock())
    assert found() == usual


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


def test_of_two_bugs_with_one_signature_it_is_the_one_whose_fix_is_enough(engine_for):
    engine, name = engine_for(VERSION, "sim"), "derendered-text-keeps-special-token"
    done = replay(engine, shipped_fixtures()[name])
    judge(engine, done, KNOWN, done.result.findings)
    assert [each.known_as for each in done.result.findings] == [name]


@pytest.mark.parametrize(
    ("case", "bug"),
    [
        ("leak-only-when-repeated", "parallel-sampling-abort-keeps-parent"),
        ("session-as-priority-victim", "resume-from-unwritten-state"),
    ],
)
def test_a_known_bug_under_another_signature_is_one_known_finding(engine_for, case, bug):
    found = _searched_after(engine_for(VERSION, "sim"), read_trace(CASES / f"{case}.toml"))
    assert [each.known_as for each in found] == [bug]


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
    engine = engine_for(VERSION, "sim")
    (finding,) = replay(engine, trace).result.findings
    with engine.throwaway():
        ruling = Judge(engine, KNOWN).rule(finding.signature, trace)
    assert ruling.known_as.startswith("unsplit-image-outgrows")


@pytest.mark.parametrize(
    ("case", "bug"),
    [
        ("error-after-a-hang-up", "tool-output-in-parts-is-a-500"),
        ("pause-waits-for-a-deadlock", "loaded-requests-deadlock-by-priority"),
    ],
)
def test_a_known_bug_is_known_in_other_circumstances(engine_for, case, bug):
    engine, trace = engine_for(VERSION, "sim"), read_trace(CASES / f"{case}.toml")
    done = replay(engine, trace)
    judge(engine, done, KNOWN, done.result.findings)
    assert done.reproduces
    assert [each.known_as for each in done.result.findings] == [bug]
