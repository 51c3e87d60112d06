"""Models whose attention reads only recent positions, and so gives blocks back while it runs."""

import json
from pathlib import Path

import pytest

from conformance.backends.models import engine_args
from conformance.check.caches import blocks_for_one
from conformance.drive.setup import Setup
from conformance.errors import SettingsRefused
from conformance.run.replay import replay
from conformance.trace.model import PRESETS, Trace
from conformance.trace.ops import Add, Finish, Prefix
from conformance.trace.stretch import PRESET_WINDOWS
from tests.harness import BEFORE_NEWEST, NEWEST, nightly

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
@pytest.mark.parametrize("version", [NEWEST, *map(nightly, (*BEFORE_NEWEST, "0.28.0"))])
def test_blocks_are_given_back_and_a_hit_needs_only_the_recent_ones(engine_for, version, model):
    result = replay(engine_for(version, "sim"), Trace(OPS, SETTINGS, model)).result
    assert result.findings == []
    assert result.reached["prefix cache hit"] == 1
    assert result.reached["blocks left behind"] > 5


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
        engine_for(NEWEST, "sim").start(Setup("llama4", "sync", SETTINGS | {"block_size": 32}))


def test_the_least_pool_counts_each_group_in_its_own_blocks(engine_for):
    (engine := engine_for(NEWEST, "sim")).start(Setup("gemma4", "sync", SETTINGS))
    assert [group.block_size for group in engine.profile.groups] == [4, 8]
    least = 1 + blocks_for_one(engine.profile)
    engine.start(Setup("gemma4", "sync", SETTINGS | {"num_gpu_blocks_override": least}))
    with pytest.raises(SettingsRefused):
        engine.start(Setup("gemma4", "sync", SETTINGS | {"num_gpu_blocks_override": least - 2}))
