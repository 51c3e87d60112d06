"""Models whose attention reads only recent positions, and so gives blocks back while it runs."""

import json
from pathlib import Path

import pytest

from conformance.backends.models import engine_args
from conformance.engines import SettingsRefused
from conformance.model.caches import blocks_for_one
from conformance.observation.profile import Setup
from conformance.run.replay import replay
from conformance.search.search import Plan
from conformance.trace.model import PRESETS, Trace
from conformance.trace.ops import Add, Finish, Prefix
from conformance.trace.stretch import PRESET_WINDOWS
from tests.faults.catalog import LOCAL_FAULTS
from tests.harness import IN_PROCESS, Counted, hunt, known_on

VERSION = "0.35.0"
MODELS = {"window": "gemma3", "chunk": "llama4", "two block sizes": "gemma4"}
SETTINGS = {
    "block_size": 4,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 8,
    "enable_prefix_caching": True,
    "async_scheduling": False,
}
OPS = (Add("a", 30, 20), Finish("a"), Add("b", 33, 2, prefix=Prefix("a", 29)), Finish("b"))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("version", ["0.28.0", "0.34.0", VERSION])
def test_blocks_are_given_back_and_a_hit_needs_only_the_recent_ones(engine_for, version, model):
    result = replay(engine_for(version, "sim"), Trace(OPS, SETTINGS, model)).result
    assert result.findings == []
    assert result.reached["prefix cache hit"] == 1
    assert result.reached["blocks left behind"] > 5


@pytest.mark.parametrize("name", LOCAL_FAULTS)
def test_a_planted_fault_is_found(engine_for, name):
    model = MODELS[name.partition("-")[0]]
    quarry = {name: lambda found: found.signature.invariant == LOCAL_FAULTS[name].invariant}
    engine = engine_for(VERSION, "sim", name)
    assert name in hunt(
        engine, model, 1, 120, quarry, known=known_on(VERSION), shrinks=False, **IN_PROCESS
    )


@pytest.mark.parametrize("model", [*MODELS.values(), "llama"])
def test_a_search_of_stock_vllm_finds_nothing_new(engine_for, model):
    plan = Plan(model, 3600, 1, known=known_on(VERSION), shrink_seconds=1, **IN_PROCESS)
    result = Counted(engine_for(VERSION, "sim"), plan, 60).run()
    assert [finding.signature for finding in result.findings if finding.is_new] == []
    assert result.reached["preemption"]


def test_a_presets_window_is_lifted_with_its_blocks():
    configs = {p: Path(engine_args(p)["model"], "config.json").read_text() for p in PRESETS}
    names = ("sliding_window", "attention_chunk_size")
    windows = {
        preset: {name: value for name, value in json.loads(text).items() if name in names and value}
        for preset, text in configs.items()
    }
    assert {name: window for name, window in windows.items() if window} == PRESET_WINDOWS


def test_a_block_that_does_not_divide_the_chunk_is_refused(engine_for):
    with pytest.raises(SettingsRefused, match="no multiple of block_size: they are 16 and 32"):
        engine_for(VERSION, "sim").start(Setup("llama4", "sync", SETTINGS | {"block_size": 32}))


def test_the_least_pool_counts_each_group_in_its_own_blocks(engine_for):
    (engine := engine_for(VERSION, "sim")).start(Setup("gemma4", "sync", SETTINGS))
    assert [group.block_size for group in engine.profile.groups] == [4, 8]
    least = 1 + blocks_for_one(engine.profile)
    engine.start(Setup("gemma4", "sync", SETTINGS | {"num_gpu_blocks_override": least}))
    with pytest.raises(SettingsRefused):
        engine.start(Setup("gemma4", "sync", SETTINGS | {"num_gpu_blocks_override": least - 2}))
