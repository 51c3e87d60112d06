"""What takes a tokenizer: stop strings, and grammars that compile late or fail."""

import pytest

from conformance.drive.setup import Setup
from conformance.errors import BadInput, Unsupported
from conformance.observation.facts import OUTPUT_KINDS
from conformance.run.remote import RemoteRun
from conformance.trace.ops import Abort, Add, Compile, Finish, Step
from conformance.trace.read import read_op
from tests.harness import NEWEST
from tests.test_requests import SETTINGS, kinds, result_of

TOKENIZER = {"skip_tokenizer_init": False}
WITH_TEXT = {**SETTINGS, **TOKENIZER, "async_scheduling": True}
EVERYWHERE = [("sim", "sync"), ("sim", "async"), ("cpu", "sync")]


@pytest.mark.parametrize(("backend", "front"), EVERYWHERE)
def test_a_stop_string_ends_its_request_in_the_core_too(engine_for, backend, front):
    ops = [
        Add(f"{kind}{n}", 5, 9, n=n, stop_after=3, stop_on="string", outputs=kind)
        for kind in OUTPUT_KINDS
        for n in (1, 2)
    ]
    result = result_of(engine_for(NEWEST, backend), *ops, front=front, settings=WITH_TEXT)
    assert result.findings == []
    # The core knows of no stop: the front end aborts them all.
    assert (result.reached["add: a stop string"], result.reached.get("ended: stop", 0)) == (6, 0)
    assert result.reached["ended: length"] == 1  # the drain's own


@pytest.mark.parametrize(("backend", "front"), EVERYWHERE)
def test_a_request_waits_for_its_grammar_and_no_other_does(engine_for, backend, front):
    ops = [Add(name, 5, 4, grammar=True) for name in ("late", "bad", "gone", "first")]
    ops += Add("plain", 5, 2), Compile("first"), Finish("plain"), Step(12), Abort("gone")
    ops += Compile("gone"), Compile("bad", fails=True), Step(2), Compile("late")
    result = result_of(engine_for(NEWEST, backend), *ops, front=front, settings=WITH_TEXT)
    assert result.findings == []
    assert result.reached["abort: awaiting its grammar"] == result.reached["ended: error"] == 1
    assert result.reached["ended: length"] == 4


def test_a_token_that_the_grammar_forbids_is_seen_on_a_real_runner_too(engine_for):
    engine = engine_for(NEWEST, "cpu", "grammar-never-advances")
    result = result_of(engine, Add("a", 5, 4, grammar=True), settings=WITH_TEXT)
    assert kinds(result) == ["wrong-token"]


@pytest.mark.nightly
def test_the_grammar_holds_to_the_end_of_a_long_answer(engine_for):
    """A grammar that could be complete would let the model end its text, and then say anything."""
    ops = [Add(f"r{number}", 3, 50, grammar=True) for number in range(12)]
    result = result_of(engine_for(NEWEST, "cpu"), *ops, model="llama", settings=WITH_TEXT)
    assert (result.findings, result.reached["ended: length"]) == ([], 13)


@pytest.mark.parametrize("fields", [{"grammar": True}, {"stop_after": 1, "stop_on": "string"}])
def test_with_no_tokenizer_they_are_refused_by_name(engine_for, fields):
    with pytest.raises(Unsupported, match="skip_tokenizer_init = false"):
        result_of(engine_for(NEWEST, "sim"), Add("a", 4, 1, **fields))


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"stop_on": "strings"}, "'string'"),
        ({"grammar": True, "stop_after": 1}, "cannot have stop_after"),
        ({"grammar": True, "resumable": True}, "cannot have a grammar"),
    ],
)
def test_a_bad_field_is_named(fields, error):
    with pytest.raises(BadInput, match=error):
        read_op({"op": "add", "id": "a", "prompt": 4, "max_tokens": 1, **fields})


@pytest.mark.parametrize("front", ["sync", "async"])
def test_a_step_that_awaits_its_grammar_does_not_outlast_its_example(engine_for, front):
    engine = engine_for(NEWEST, "sim")
    settings = {"block_size": 4, "max_model_len": 32, "max_num_seqs": 2, **TOKENIZER}
    engine.start(
        Setup("llama", front, settings | {"async_scheduling_depth": 3, "max_num_batched_tokens": 4})
    )
    for steps in range(1, 5):
        # With no drain, as an example that has met an error ends.
        RemoteRun(engine).play([Add("a", 7, 9, grammar=True), Compile("a"), Step(steps)])
        (run := RemoteRun(engine)).play([Add("b", 3, 2), Finish("b")])
        run.drain()
        assert not run.sightings
