"""Salts, resets, penalties, adapters, kinds of outputs, sessions' ends, late readers and pauses."""

import pytest

from conformance.errors import BadInput, Unsupported
from conformance.observation.facts import OUTPUT_KINDS
from conformance.run.replay import replay
from conformance.trace.model import FRONTS, Trace
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    EndInput,
    Finish,
    LoadAdapter,
    Pause,
    Prefix,
    Read,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
    Step,
)
from conformance.trace.read import read_op
from tests.faults.reported import REPORTED
from tests.harness import NEWEST, nightly

MODEL = "nemotron-h"
SETTINGS = {
    "block_size": 8,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "enable_prefix_caching": True,
    "async_scheduling": False,
}
LORA = {"enable_lora": True, "max_loras": 1}


def result_of(engine, *ops, front="sync", model=MODEL, settings=SETTINGS):
    return replay(engine, Trace(ops, settings, model, front=front)).result


def kinds(result):
    return [finding.signature.kind for finding in result.findings]


def under_salts(*salts):
    for place, salt in enumerate(salts):
        yield Add(f"r{place}", 20, 2, prefix=Prefix("text", 20), salt=salt)
        yield Finish(f"r{place}")


@pytest.mark.parametrize("front", FRONTS)
def test_only_requests_of_one_salt_share_a_prefix(engine_for, front):
    result = result_of(engine_for(NEWEST, "sim"), *under_salts(0, 1, 2, 1), front=front)
    assert result.findings == []
    assert result.reached["prefix cache hit"] == 1


@pytest.mark.parametrize("model", ["llama", "mamba2"])
@pytest.mark.parametrize("change", ["", "reset-forgets-nothing"])
def test_nothing_is_hit_after_a_reset(engine_for, model, change):
    first, finish, second, _ = under_salts(0, 0)
    ops = first, finish, ResetPrefixCache(), second
    result = result_of(engine_for(NEWEST, "sim", change), *ops, model=model)
    assert kinds(result) == ["stale"] * bool(change)


def test_a_reset_that_is_turned_down_leaves_hits_lawful(engine_for):
    first, finish, second, _ = under_salts(0, 0)
    ops = first, finish, Add("busy", 2, 9), Step(), ResetPrefixCache(), second
    result = result_of(engine_for(NEWEST, "sim"), *ops)
    assert (result.findings, result.reached["prefix cache hit"]) == ([], 1)


@pytest.mark.parametrize("front", FRONTS)
def test_adapters_take_turns_and_share_no_prefix(engine_for, front):
    text = Prefix("text", 20)
    ops = [Add(f"r{i}", 20, 2, prefix=text, adapter=each) for i, each in enumerate((1, 2, 0))]
    ops += *(Finish(op.id) for op in ops), Add("again", 20, 2, prefix=text, adapter=2)
    result = result_of(engine_for(NEWEST, "sim"), *ops, front=front, settings=SETTINGS | LORA)
    assert result.findings == []
    assert result.reached["add: more adapters than fit"] == 1
    assert result.reached["prefix cache hit"] == 1


_CHANGING_ADAPTERS = (
    *(LoadAdapter(3), Add("a", 5, 6, adapter=1), Add("b", 5, 4, adapter=2), Step(2)),
    *(RemoveAdapter(1), Step(), LoadAdapter(2), Finish("a"), Finish("b"), RemoveAdapter(9)),
    *(Add("c", 5, 6, adapter=2), Add("d", 5, 3), Finish("c")),
)


@pytest.mark.parametrize(("backend", "front"), [("sim", "async"), ("cpu", "sync")])
def test_adapters_come_and_go_while_requests_run(engine_for, backend, front):
    engine, settings = engine_for(NEWEST, backend), SETTINGS | LORA
    result = result_of(engine, *_CHANGING_ADAPTERS, front=front, model="llama", settings=settings)
    assert (result.findings, result.reached["remove_adapter: in use"]) == ([], 1)
    assert result.reached.get("outputs compared") == (5 if backend == "cpu" else None)


@pytest.mark.parametrize(
    ("version", "model", "setting"),
    [
        (NEWEST, "qwen3-next", LORA),
        nightly(
            "0.34.0",
            "mamba",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}},
        ),
    ],
)
def test_what_the_cpu_kernels_lack_is_refused_by_name(engine_for, version, model, setting):
    with pytest.raises(Unsupported, match=f"cannot take {next(iter(setting))}"):
        result_of(engine_for(version, "cpu"), model=model, settings=SETTINGS | setting)


def test_an_adapter_is_refused_by_name_without_lora(engine_for):
    with pytest.raises(Unsupported, match="enable_lora"):
        result_of(engine_for(NEWEST, "sim"), Add("a", 4, 1, adapter=1))


@pytest.mark.parametrize(("backend", "front"), [("sim", "sync"), ("sim", "async"), ("cpu", "sync")])
def test_every_kind_of_outputs_ends_rightly(engine_for, backend, front):
    ops = []
    for kind in OUTPUT_KINDS:
        ops += [Add(kind, 5, 4, outputs=kind), Add("many", 5, 3, n=3, outputs=kind), Finish("many")]
        ops += [Add("cut", 15, 2, n=2, outputs=kind), Step(2), Abort("cut")]
    result = result_of(engine_for(NEWEST, backend), *ops, front=front)
    # Aborting a request with children leaves its parent, whatever its outputs are.
    assert [f.signature.cause for f in result.findings] == ["in OutputProcessor.parent_requests"]
    assert result.reached["add: delta outputs"] == result.reached["add: final outputs"] == 3


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("steps", [0, 3, 6], ids=["input queued", "answering", "awaiting input"])
def test_a_session_ends_with_its_input(engine_for, front, steps):
    ops = Add("a", 5, 2, resumable=True), Append("a", 3), *[Step()] * steps, EndInput("a")
    result = result_of(engine_for(NEWEST, "sim"), *ops, Append("a", 3), Finish("a"), front=front)
    assert result.findings == []
    assert (result.reached["append"], result.reached["end_input"]) == (1, 1)
    # The drain would have aborted a session that was left.
    assert not [situation for situation in result.reached if situation.startswith("abort")]


@pytest.mark.parametrize("front", FRONTS)
def test_a_session_may_end_on_an_input_that_does_not_fit(engine_for, front):
    ops = Add("a", 40, 1, resumable=True), Finish("a"), Append("a", 40), EndInput("a")
    assert result_of(engine_for(NEWEST, "sim"), *ops, front=front).findings == []


def test_an_answer_and_the_empty_one_after_it_may_be_queued_in_one_step(engine_for):
    ops = Add("a", 15, 1, resumable=True, reads=False), Append("a", 20), Append("a", 29), Step(7)
    assert result_of(engine_for(NEWEST, "sim"), *ops, front="async").findings == []


def test_a_sessions_window_may_lag_by_the_steps_in_flight(engine_for):
    ops = Add("a", 31, 4, stop_after=3, resumable=True), Append("a", 1), Step(5)
    settings = {"block_size": 8, "max_model_len": 63}
    assert (
        kinds(result_of(engine_for(NEWEST, "sim"), *ops, model="gemma3", settings=settings)) == []
    )


@pytest.mark.parametrize("outputs", ["cumulative", "delta"])
@pytest.mark.parametrize("ending", [Read("a"), EndInput("a")])
@pytest.mark.parametrize("change", ["", "backlog-merges-answers"])
def test_a_session_that_is_read_late_has_each_answer_apart(engine_for, change, ending, outputs):
    add = Add("a", 4, 3, resumable=True, reads=False, outputs=outputs)
    ops = add, Append("a", 2), Append("a", 2), Finish("a"), ending
    result = result_of(engine_for(NEWEST, "sim", change), *ops, front="async")
    assert kinds(result) == ["merged-answers"] * bool(change)
    assert result.reached["read: a session's answers, late"] == 1


@pytest.mark.parametrize("mode", ["wait", "abort"])
def test_a_pause_of_any_mode_leaves_no_client_waiting(engine_for, mode):
    sorts = Add("a", 5, 9), Add("b", 5, 9, n=2, outputs="final"), Add("c", 2, 1, resumable=True)
    ops = *sorts, Step(3), Add("d", 5, 2), Pause(mode), Add("e", 5, 2), Step(2), Resume()
    result = result_of(engine_for(NEWEST, "sim"), *ops, front="async")
    assert result.findings == []
    assert result.reached["ended: length"] == {"wait": 6, "abort": 2}[mode]
    with pytest.raises(Unsupported, match="async and http fronts"):
        result_of(engine_for(NEWEST, "sim"), Pause(mode))


@pytest.mark.parametrize("number", REPORTED)
def test_a_reported_bug_can_be_put_back_and_spares_a_plain_request(engine_for, number):
    assert result_of(engine_for(NEWEST, "sim", f"report {number}"), Add("a", 5, 2)).findings == []


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"salt": 1}, "cache salts"),
        ({"outputs": "delta"}, "outputs"),
        ({"penalties": True}, "penalties"),
        ({"skips_cache": True}, "skip the prefix cache"),
        ({"reports_hits": True}, "cache events"),
    ],
)
def test_v0_refuses_by_name(engine_for, field, named):
    with pytest.raises(Unsupported, match=named):
        result_of(engine_for("0.7.3", "cpu"), Add("a", 4, 1, **field), model="jamba", settings={})


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"outputs": "deltas"}, "'delta'"),
        ({"outputs": "final", "resumable": True}, "final output"),
        ({"skips_cache": True, "resumable": True}, "cannot have skips_cache"),
        ({"salt": -1}, "salt"),
        ({"penalties": True, "stop_after": 1}, "penalties cannot have stop_after"),
    ],
)
def test_a_bad_field_is_named(fields, error):
    with pytest.raises(BadInput, match=error):
        read_op({"op": "add", "id": "a", "prompt": 4, "max_tokens": 1, **fields})
