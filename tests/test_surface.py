"""What is read from the build under test, and which values are drawn for it."""

from enum import Enum
from types import SimpleNamespace
from typing import Literal

import pytest

from conformance.drive.surface import Field, sorted_out, values_of
from conformance.errors import BadInput
from conformance.observation.facts import encoded
from conformance.patching.edits import Edit
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import (
    Add,
    CallMethod,
    FailCopy,
    Finish,
    LoadAdapter,
    Pause,
    Prefix,
    Resume,
    Step,
)
from conformance.trace.read import read_trace
from conformance.trace.write import dumps
from tests import trees
from tests.harness import NEWEST, command_json, engine_on

_Mode = Enum("_Mode", {"ONE": "one", "TWO": "two"})


@pytest.mark.parametrize(
    ("name", "field", "values"),
    [
        ("eager", Field(bool, False), (True,)),
        ("eager", Field(bool | None, True), (False, None)),
        ("mode", Field(Literal["a", "b", "c"], "b"), ("a", "c")),
        ("mode", Field(_Mode, "one"), ("two",)),
        ("depth", Field(int, 2, (SimpleNamespace(ge=0, le=3),)), (1, 3, 0)),
        ("share", Field(float, 0.5, (SimpleNamespace(gt=0.3, lt=1),)), (0.9,)),
        ("cache_gb", Field(float, 4.0), (2**-10,)),
        ("cache_gb", Field(int, 4), ()),
        ("name", Field(str | None, None), ()),
        ("trust_remote_code", Field(bool, False), ()),
        ("master_port", Field(int, 0), ()),
    ],
)
def test_only_flags_numbers_and_choices_are_drawn_within_their_bounds(name, field, values):
    assert values_of(name, field) == values


def test_a_name_is_driven_or_has_a_reason_or_is_unknown():
    assert sorted_out("abc", "ax", {"b": "why", "y": "gone"}) == (("a",), {"b": "why"}, ("c",))


_TRAINER = Trace(
    (
        LoadAdapter(1, name="other", weights=1),
        Add("a", 9, 3, adapter=1, params=encoded({"logprobs": 2, "seed": None})),
        Finish("a"),
        Pause(generation=True),
        Resume(),
        Pause(sleep=True, level=2),
        Resume(only="weights"),
        CallMethod("is_sleeping"),
        CallMethod("check_health_generate"),
        Resume(),
        CallMethod("check_health_generate"),
        Add("b", 9, 1, adapter=1, prefix=Prefix("a", 8), slow_send=True),
        Step(),
    ),
    {"enable_lora": True, "block_size": 4, "long_prefill_token_threshold": 4},
    "llama",
    "async",
)


def test_none_and_each_field_survive_a_file(tmp_path):
    ops = (*_TRAINER.ops, FailCopy(lasting=True))
    trace = Trace(ops, {"prefix_cache_retention_interval": None}, "llama", "async")
    (path := tmp_path / "trace.toml").write_text(dumps(trace))
    assert read_trace(path) == trace


def test_a_trainers_cycle_is_clean(engine_for):
    result = replay(engine_for(NEWEST, "sim"), _TRAINER).result
    assert [finding.violation for finding in result.findings] == []
    assert result.reached["pause: sleep at level 2"] == 1


@pytest.mark.vllm
def test_doctor_knows_every_name_of_the_newest_release():
    _, result = command_json("doctor", f"--vllm={NEWEST}")
    surface = result["surface"]
    assert {part: names["unknown"] for part, names in surface.items() if names["unknown"]} == {}
    assert {"min_tokens", "prompt_logprobs"} <= set(surface["request_fields"]["driven"])
    assert "trust_remote_code" in surface["settings"]["left_out"]


@pytest.mark.vllm
def test_a_setting_that_a_change_adds_is_drawn_or_named(tmp_path):
    tree = trees.copy_of(NEWEST, tmp_path / "tree")
    path = tree / "vllm/engine/arg_utils.py"
    first = "    model: str = ModelConfig.model\n"
    added = "    skips_a_beat: bool = False\n    beat_names: list[str] | None = None\n"
    path.write_text(path.read_text().replace(first, first + added, 1))
    with engine_on(NEWEST, "sim", tree=tree) as engine:
        plain = engine.build.plain
    assert (plain.settings["skips_a_beat"], plain.unknown) == ((True,), ("beat_names",))


@pytest.mark.parametrize("front", ["sync", "async"])
def test_a_field_of_the_wrong_type_is_bad_input(engine_for, front):
    trace = Trace((Add("a", 3, 1, params=encoded({"logprobs": [1]})),), {}, "llama", front)
    with pytest.raises(BadInput, match="operation 1: params: logprobs: Input should be"):
        replay(engine_for(NEWEST, "sim"), trace)


def test_scores_of_chosen_tokens_that_are_lost_on_the_way_are_found(engine_for):
    asked = encoded({"prompt_logprob_token_ids": [[9, 10]], "prompt_logprob_start": 4})
    trace = Trace((Add("a", 9, 2, outputs="delta", params=asked),), {}, "llama")
    engine = engine_for(NEWEST, "sim")
    assert replay(engine, trace).result.findings == []
    function = "v1.core.sched.scheduler:Scheduler.update_from_output"
    with engine.throwaway():
        assert not engine.fix(
            (Edit(function, "prompt_token_id_logprobs_dict.get(req_id)", "None"),)
        )
        (found,) = replay(engine, trace).result.findings
    assert found.signature.cause == "of chosen tokens: not one for each place"


def test_a_refused_request_is_no_finding_though_it_is_counted(engine_for):
    ops = (Pause("abort", generation=True), Add("a", 3, 1), Resume())
    trace = Trace(ops, {"disable_log_stats": False}, "llama", "async")
    result = replay(engine_for(NEWEST, "sim"), trace).result
    assert (result.findings, result.reached["add: refused, with a reason"]) == ([], 1)
