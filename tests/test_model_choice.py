from dataclasses import replace
from math import inf

import pytest

from conformance.drive.setup import Build, Setup
from conformance.errors import BadInput, SettingsRefused
from conformance.releases import catalog, choice
from conformance.run.model_choice import choose_model, choose_models
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.search.settings import first_settings
from conformance.trace import values
from tests.harness import BEFORE_NEWEST, IN_PROCESS, NEWEST, known_on

BUILD = Build("1.0", "sim", ("sync",), ("mamba2", "llama"), frozenset(), frozenset(), False)


@pytest.mark.parametrize(
    ("given", "models"),
    [
        ("all", ["mamba2", "llama"]),
        (" ALL ", ["mamba2", "llama"]),
        ("llama,all,org/name", ["llama", "mamba2", "org/name"]),
    ],
)
def test_all_is_every_preset_that_the_build_has(given, models):
    assert choose_models(BUILD, values.models(given), seed=0) == models


def test_a_preset_that_the_build_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(BadInput, match="has no gemma3; its presets are: mamba2, llama"):
        choose_model(BUILD, "gemma3")


def test_every_preset_starts_on_the_packages_that_are_installed(engine_for):
    engine = engine_for(NEWEST, "sim")
    for preset in engine.build.presets:
        engine.start(Setup(preset, "sync", first_settings(engine.build)))
        assert engine.profile.max_model_len


def test_only_all_leaves_out_a_preset_that_refuses_a_pinned_setting(engine_for):
    engine, pinned = engine_for(NEWEST, "sim"), {"prefix_cache_retention_interval": 16}
    plan = Plan("llama", inf, 1, pinned, more_models=("gemma3",), transitions=1, front="sync")
    with pytest.raises(SettingsRefused):
        Search(engine, plan).run()
    notes = Search(engine, replace(plan, skips_unfit_models=True)).run().notes
    assert [note for note in notes if note.startswith("llama was not searched, as ")]
    with pytest.raises(SettingsRefused):
        Search(engine, replace(plan, more_models=(), skips_unfit_models=True)).run()


def test_the_default_is_the_newest_release_unless_that_lacks_the_model(monkeypatch):
    monkeypatch.setattr(choice.installed, "installed_folder", lambda: None)
    assert choice.choose_for_all(None, ()).version == catalog.VERSIONS[-1] == NEWEST
    assert choice.choose_for_all(None, ("jamba",)).version == "0.34.0"


def test_only_a_search_of_an_older_release_says_that_it_may_find_old_bugs():
    quiet = [version for version in catalog.VERSIONS if not catalog.notes_on_age(version)]
    assert sorted(quiet) == sorted((NEWEST, *BEFORE_NEWEST))
    assert catalog.notes_on_age("0.99.0") == []


def test_a_search_finds_nothing_new_and_gives_up_a_value_that_is_refused(engine_for):
    plan = Plan("nemotron-h", inf, 1, known=known_on(NEWEST), transitions=3000, **IN_PROCESS)
    result = Search(engine_for(NEWEST, "sim"), plan).run()
    assert [finding.signature for finding in result.findings if finding.is_new] == []
    # Each of its few values is tried three times.
    (refused,) = (n for why, n in result.refused.items() if "retention_interval" in why)
    assert refused <= 18
