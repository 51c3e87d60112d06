"""What the search keeps, and what it makes of that."""

from collections import Counter
from dataclasses import replace
from functools import partial
from math import inf
from random import Random

import pytest

from conformance.campaign import corpus_folder
from conformance.drive.setup import Build, Setup
from conformance.findings.results import Coverage, Result, summed
from conformance.observation.profile import Feature, Group, Profile
from conformance.report import html
from conformance.run import in_engine_server
from conformance.run.fatal_calls import Experience, Hazards
from conformance.run.novelty import Branch
from conformance.run.remote import RemoteRun
from conformance.run.replay import start_for
from conformance.search import fitting, guide, moves, source
from conformance.search.common_traits import Theme
from conformance.search.corpus import Corpus
from conformance.search.feature_pairs import Mixes
from conformance.search.mutation import Mutator
from conformance.search.search import Plan
from conformance.search.settings import varied
from conformance.search.shapes import PICKS, Children, Shape
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import STEP, Add
from conformance.trace.read import read_trace
from conformance.trace.write import dumps
from tests.harness import IN_PROCESS, NEWEST, Counted, known_on
from tests.outcomes import MARKUP, leak, outcome_of

_ADAPTERS, _PRIORITY = {"enable_lora": True}, {"scheduling_policy": "priority"}
TRACE = Trace((Add("a", 5, 2), STEP, STEP, STEP), {"block_size": 4}, "llama")


def test_only_what_reaches_something_new_is_kept():
    corpus, branch = Corpus({}), Branch("file.py", 1, 2)
    assert corpus.offer(TRACE, {branch: 2}).trace.ops == TRACE.ops[:2]
    assert corpus.offer(TRACE, {branch: 4}) is None
    other = Corpus({})
    other.adopt(corpus.entries * 2)
    assert (len(other.entries), other.offer(TRACE, {branch: 1})) == (1, None)


def test_a_trace_that_runs_a_changed_line_is_worth_more():
    corpus = Corpus({"file.py": {7}})
    plain, changed = (corpus.offer(TRACE, {Branch("file.py", 1, line): 1}) for line in (2, 7))
    assert changed.weight > 2 * plain.weight


def test_what_took_longer_to_reach_is_worth_more():
    corpus = Corpus({})
    common = corpus.offer(TRACE, {("state", number): 1 for number in range(50)})
    for _ in range(100):
        corpus.offer(TRACE, {})
    assert corpus.offer(TRACE, {("rare",): 1}).weight > 5 * common.weight


def test_every_mutant_can_be_saved_and_read(tmp_path):
    groups = (Group("attention", 4),)
    profile = Profile(4, 48, 4, 8, 8, 20, 4, groups, frozenset(Feature), "finished_req_ids")
    random, parents = Random(0), [trace.ops for trace in shipped_fixtures().values()]
    mutator, differing = Mutator(random, profile, lambda: random.choice(parents)), 0
    for ops in parents * 4:
        (path := tmp_path / "mutant.toml").write_text(dumps(Trace(mutant := mutator.mutated(ops))))
        assert read_trace(path).ops == mutant
        differing += mutant != ops
    assert differing > 3 * len(parents)


def test_a_varied_budget_stays_at_or_above_the_scheduled_tokens():
    profile = Profile(4, 48, 4, 8, 8, 20, 4, (Group("attention", 4),), frozenset(), "pending")
    build = Build("0.36.0", "sim", ("sync",), (), frozenset(), frozenset(), False)
    settings = {"max_num_batched_tokens": 17, "max_num_scheduled_tokens": 16}
    drawn = (varied(Random(seed), build, profile, settings, {}) for seed in range(100))
    budgets = {each["max_num_batched_tokens"] for each in drawn if each.keys() == settings.keys()}
    assert budgets - {17} == {16, 18, 19}


def test_the_folder_keeps_a_bounded_corpus_and_outlives_damage(tmp_path):
    traces = [replace(TRACE, ops=(Add("a", length, 1),)) for length in range(1, 700)]
    corpus_folder.add(tmp_path, traces)
    assert len(kept := corpus_folder.read(tmp_path, ())) == 600
    assert all(trace in traces for trace in kept)
    next((tmp_path / "corpus").iterdir()).write_text("not a trace")
    assert len(corpus_folder.read(tmp_path, ())) == 599


def test_changed_lines_that_never_ran_are_reported(tmp_path):
    before = "def f(x):\n    if x:\n        return 1\n    return 2\n"
    for name, code in (("old", before), ("new", before.replace("1", "3").replace("2", "4"))):
        (tmp_path / name / "v1").mkdir(parents=True)
        (tmp_path / name / "v1/a.py").write_text(code)
    changed = source.changed_lines(root := str(tmp_path / "new"), str(tmp_path / "old"))
    assert changed == {"v1/a.py": {3, 4}}
    outcome = outcome_of()
    outcome.result.coverage = source.coverage_of(root, [Branch("v1/a.py", 2, 4)], changed)
    assert outcome.result.changed_and_never_run == {"v1/a.py:f": [3]}
    assert "v1/a.py:f, line 3" in html.page(outcome)


def test_a_line_that_any_shard_ran_was_run():
    one, other = (
        Result("", "", "", coverage={"a.py:f": Coverage(3, missed)}) for missed in ((1, 2), (2, 3))
    )
    assert summed([one, other]).coverage == {"a.py:f": Coverage(3, (2,))}


def test_the_page_plots_the_search_and_lists_functions():
    outcome = outcome_of(leak(first_seen_s=30.0))
    outcome.result.growth = [(15.0, 10), (45.0, 20)]
    outcome.result.coverage = {f"a.py:{MARKUP}": Coverage(5, (1, 2))}
    page = html.page(outcome)
    assert 'points="0.0,158.0 200.0,80.0 600.0,2.0 800.0,2.0"' in page
    assert "3 of 5" in page and "<script>" not in page


def test_the_mix_of_settings_that_has_run_least_is_chosen():
    plain, with_adapters, with_priority, with_both = (
        Setup("llama", "sync", {"block_size": 4, "async_scheduling": True} | more)
        for more in ({}, _ADAPTERS, _PRIORITY, _ADAPTERS | _PRIORITY)
    )
    mixes = Mixes()
    for setup in (plain, with_adapters, with_priority):
        mixes.note(setup)
    assert mixes.rarest([with_adapters, with_both, with_priority]) == with_both
    mixes.note(with_adapters)
    assert mixes.rarest([plain, with_adapters, with_priority]) == with_priority


def test_a_theme_shapes_most_requests_and_leaves_the_rest():
    shapes = [Shape(prompt, 0) for prompt in range(PICKS)]
    assert list(map(Theme().applied_to, shapes)) == shapes
    themed = list(map(Theme("longest", Children(2)).applied_to, shapes))
    alike = [shape for shape in themed if shape.trait == Children(2)]
    assert PICKS / 2 < len(alike) < PICKS
    assert min(shape.prompt for shape in alike) > 0.9 * PICKS


@pytest.mark.nightly
def test_mutation_follows_from_the_seed_and_finds_nothing_new(engine_for, monkeypatch):
    monkeypatch.setattr(guide, "_WARM_UP", 6000)

    def searched(transitions=10_000, corpus=()):
        plan = Plan("llama", inf, 3, known=known_on(NEWEST), corpus=corpus, **IN_PROCESS)
        search = Counted(engine_for(NEWEST, "sim"), replace(plan, transitions=transitions), inf)
        assert not [finding.signature for finding in search.run().findings if finding.is_new]
        return search

    first = searched()
    assert first.result.reached["transitions in mutated traces"] > 1000
    assert searched().operations == first.operations
    schedule = first.result.coverage["v1/core/sched/scheduler.py:Scheduler.schedule"]
    assert 0 < len(schedule.missed) < schedule.lines / 2

    # A later run begins with what this one has kept.
    kept = first.guide.corpus.entries[-1].trace
    _, (setup, ops), *_ = searched(1000, (kept,)).operations
    assert (setup.settings, ops[0]) == (kept.engine, kept.ops[0])


def test_a_call_is_avoided_where_it_mostly_ends_the_example():
    experience = Experience()
    for number in range(4):
        experience.note(Hazards(risked=[(("deadly",), True), (("unlucky",), number == 0)]))
    avoided = []
    for _ in range(8):
        experience.note(Hazards())
        avoided.append(experience.to_avoid)
    assert Counter(avoided) == {frozenset({("deadly",)}): 7, frozenset(): 1}


def test_an_example_goes_on_past_a_call_that_has_ended_others(engine_for):
    engine = engine_for(NEWEST, "sim")
    fixture = shipped_fixtures()["forced-reset-fails-on-session"]
    experience, runs = Experience(), []
    for _ in range(3):
        start_for(engine, fixture)
        runs.append(run := RemoteRun(engine))
        run.queue(partial(in_engine_server.avoid, situations=experience.to_avoid))
        run.queue(partial(moves.play, fitting.play, ((*fixture.ops, Add("later", 1, 1)),)))
        run.drain()
        experience.note(run.hazards)
    assert [bool(run.sightings) for run in runs] == [True, True, False]
    assert runs[-1].ops[-1] == Add("later", 1, 1)
