"""A search of stock vLLM reaches what each feature is for, and finds nothing new."""

from math import inf

import pytest

from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.model import LATENT_PRESETS, NIXL, NIXL_PUSH
from tests.harness import IN_PROCESS, NEWEST, known_on, nightly

MODEL, SEED = "nemotron-h", 1
_RACES = ("hang-up", "abort in step", "read", "abort: ended, its output on the way")
_RANKS = {"pinned": {"data_parallel_size": 2}}
_OF_WAVES = "ranks: a wave ends", "ranks: a pause has reached only some"
_ENDS, _PREEMPTS = ("ended: length",), ("preemption",)


def _searched(engine, model, transitions, **plan):
    known = known_on(engine.build.version)
    plan = Plan(model, inf, SEED, known=known, transitions=transitions, **plan)
    result = Search(engine, plan).run()
    assert [finding.signature for finding in result.findings if not finding.known_as] == []
    return result


def _with(**settings):
    return {**IN_PROCESS, "pinned": IN_PROCESS["pinned"] | settings}


def _connected_by(connector, **options):
    config = {"kv_connector": connector, **options}
    return _with(kv_transfer_config=config) | {"more_models": ("llama",)}


# The model, what the search is held to, its transitions, and what it must reach.
_FEATURES = {
    "window": ("gemma3", IN_PROCESS, 2000, _PREEMPTS),
    "chunk": ("llama4", IN_PROCESS, 2000, _PREEMPTS),
    "two block sizes": ("gemma4", IN_PROCESS, 2000, _PREEMPTS),
    "images": (
        "qwen3.5",
        IN_PROCESS,
        3000,
        ("encoder cache hit", "add: a prefix with another image"),
    ),
    "offloading": (
        MODEL,
        _with(enable_prefix_caching=True, kv_offloading_size=0.00025),
        4000,
        ("offloading: load",),
    ),
    "scripted connector": (
        "gemma3",
        _connected_by(SCRIPTED_CONNECTOR, kv_load_failure_policy="recompute"),
        3000,
        ("connector: failed load",),
    ),
    "NIXL pull": (MODEL, _connected_by(NIXL), 2000, ("pair: copy ends",)),
    "NIXL push": (MODEL, _connected_by(NIXL_PUSH), 2000, ("pair: copy ends",)),
    "async front": (MODEL, {**IN_PROCESS, "front": "async"}, 3000, _RACES),
    "sparse attention": ("deepseek-v3.2", _connected_by(NIXL), 2000, ("pair: copy ends",)),
    "latent attention and a state": ("kimi-linear", IN_PROCESS, 2000, _PREEMPTS),
    "cross-attention": ("whisper", IN_PROCESS, 1000, _PREEMPTS),
    "waves": ("deepseek-v3", _RANKS, 400, _OF_WAVES),
    "independent ranks": ("llama", _RANKS, 800, _OF_WAVES[-1:]),
    "two workers": (MODEL, _with(tensor_parallel_size=2), 800, _ENDS),
    "two stages": (MODEL, {"front": "async", "pinned": {"pipeline_parallel_size": 2}}, 800, _ENDS),
}


@pytest.mark.parametrize(
    ("feature", "times"),
    [
        ("NIXL push", 1),
        ("waves", 1),
        ("cross-attention", 1),
        *(nightly(each, 3) for each in _FEATURES),
    ],
)
def test_with_a_feature(engine_for, feature, times):
    model, plan, transitions, wanted = _FEATURES[feature]
    reached = _searched(engine_for(NEWEST, "sim"), model, times * transitions, **plan).reached
    assert [situation for situation in wanted if not reached[situation]] == []


@pytest.mark.parametrize(
    ("version", "model", "front", "transitions"),
    [
        (NEWEST, MODEL, "sync", 300),
        nightly(NEWEST, MODEL, "async", 600),
        nightly(NEWEST, "mamba2", None, 1500),
        *(nightly(NEWEST, each, None, 1500) for each in LATENT_PRESETS),
        nightly("0.35.0", MODEL, None, 1500),
        nightly("0.34.0", "jamba", None, 3000),
        nightly("0.34.0", "mamba", None, 1500),
        nightly("0.7.3", "jamba", None, 8000),
    ],
)
def test_on_a_real_runner(engine_for, version, model, front, transitions):
    result = _searched(engine_for(version, "cpu"), model, transitions, front=front)
    assert result.reached["ended: length"]
    assert result.reached["outputs compared"] or "output comparison" in result.proven


@pytest.mark.nightly
def test_ranks_on_a_real_runner(engine_for):
    reached = _searched(engine_for(NEWEST, "cpu"), "deepseek-v3", 1500, **_RANKS).reached
    assert [each for each in (*_OF_WAVES, "outputs compared") if not reached[each]] == []


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("version", "refused"),
    # Since 0.36.0, vLLM takes no such interval for a Mamba model.
    [(NEWEST, ["engines with prefix_cache_retention_interval"]), ("0.35.0", [])],
)
def test_with_nothing_pinned_all_that_is_tried_is_reached(engine_for, version, refused):
    reached = _searched(engine_for(version, "sim"), MODEL, 60_000).reached
    assert [situation for situation, times in reached.items() if not times] == refused
