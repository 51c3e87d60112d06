"""What a search aims at, what it remembers, and what it reports of the code that it ran."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import combinations
from math import inf
from random import Random

from conformance.campaign import corpus_folder
from conformance.deployment import fitting
from conformance.deployment.mutation import Mutator
from conformance.findings.results import Coverage, Result, summed
from conformance.observation.profile import Feature, Group, Profile
from conformance.report import html
from conformance.run import in_engine_server
from conformance.run.fatal_calls import Experience, Hazards
from conformance.run.remote import RemoteRun
from conformance.run.replay import start_for
from conformance.search import features, moves, source
from conformance.search.combinations import Combinations
from conformance.search.common_traits import Theme
from conformance.search.plan import Plan
from conformance.search.shapes import PICKS, Children, Shape
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import STEP, Add
from conformance.trace.read import read_trace
from conformance.trace.write import dumps
from tests.harness import IN_PROCESS, NEWEST, Counted, known_on
from tests.outcomes import MARKUP, leak, outcome_of

TRACE = Trace((Add("a", 5, 2), STEP, STEP, STEP), {"block_size": 4}, "llama")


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


def test_a_stored_corpus_outlives_damage(tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / f"corpus/{'a' * 12}.trace").write_text(dumps(TRACE))
    (tmp_path / f"corpus/{'b' * 12}.trace").write_text("not a trace")
    assert corpus_folder.read(tmp_path, ()) == [TRACE]


def test_changed_lines_that_never_ran_are_reported(tmp_path):
    before = "def f(x):\n    if x:\n        return 1\n    return 2\n"
    for name, code in (("old", before), ("new", before.replace("1", "3").replace("2", "4"))):
        (tmp_path / name / "v1").mkdir(parents=True)
        (tmp_path / name / "v1/a.py").write_text(code)
    changed = source.changes(root := str(tmp_path / "new"), str(tmp_path / "old")).lines
    assert changed == {"v1/a.py": {3, 4}}
    outcome = outcome_of()
    outcome.result.coverage = source.coverage_of(root, [("v1/a.py", 2), ("v1/a.py", 4)], changed)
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


def test_the_one_pair_that_has_not_been_met_is_aimed_at():
    names, missing = ["abort", "adapters", "pause", "reset", "salt"], ("adapters", "reset")
    for seed in range(10):
        aims = Combinations(Random(seed), set())
        for pair in set(combinations(names, 2)) - {missing}:
            aims.note(pair)
        assert tuple(sorted(aims.choose([], names, 2))) == missing
    assert [met for met, _ in aims.shares.values()] == [9, 0]


def test_a_feature_counts_only_where_it_was_at_work():
    groups = (Group("attention", 4),)
    profile = Profile(4, 48, 4, 8, 8, 20, 4, groups, frozenset({Feature.SALT}), "pending")
    assert {"salt", "preemption"} <= set(features.switched_on(profile))
    assert features.at_work(profile, {"preemption": 1, "add: an adapter": 1}) == ["preemption"]


def test_a_theme_shapes_most_requests_and_leaves_the_rest():
    shapes = [Shape(prompt, 0) for prompt in range(PICKS)]
    assert list(map(Theme().applied_to, shapes)) == shapes
    themed = list(map(Theme("longest", Children(2)).applied_to, shapes))
    alike = [shape for shape in themed if shape.trait == Children(2)]
    assert PICKS / 2 < len(alike) < PICKS
    assert min(shape.prompt for shape in alike) > 0.9 * PICKS


def test_a_stored_corpus_is_replayed_first(engine_for):
    plan = Plan("llama", inf, 3, known=known_on(NEWEST), corpus=(TRACE,), **IN_PROCESS)
    search = Counted(engine_for(NEWEST, "sim"), replace(plan, transitions=100), inf)
    assert search.run().reached["traces of the corpus replayed"] == 1
    setup, ops = search.operations[0]
    assert (setup.settings["block_size"], ops[0]) == (4, TRACE.ops[0])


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
