from dataclasses import replace

import pytest

from conformance.engines import SettingsRefused
from conformance.observation.profile import Build
from conformance.run.model_choice import choose_model, choose_models
from conformance.search.search import Plan, Search
from conformance.trace import values
from conformance.trace.errors import BadInput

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


def test_only_all_leaves_out_a_preset_that_refuses_a_pinned_setting(engine_for):
    engine, pinned = engine_for("0.35.0", "sim"), {"prefix_cache_retention_interval": 16}
    plan = Plan("llama", 60, 1, pinned, more_models=("mamba2",), transitions=1, front="sync")
    with pytest.raises(SettingsRefused):
        Search(engine, plan).run()
    notes = Search(engine, replace(plan, skips_unfit_models=True)).run().notes
    assert [note for note in notes if note.startswith("llama was not searched, as ")]
    with pytest.raises(SettingsRefused):
        Search(engine, replace(plan, more_models=(), skips_unfit_models=True)).run()
