"""`response-contract` reads responses as a client does, with no engine."""

import json

import pytest

from conformance.check.responses import against_engine, reading
from conformance.observation.clients import EVENTS, JSON, Exchange, Generation, Parsers, Sample


def _read(*events, end=("[DONE]",), media_type=EVENTS):
    lines = [f"data: {each}\n\n" for each in (*map(json.dumps, events), *end)]
    body = "".join(lines) if media_type == EVENTS else json.dumps(events[0])
    return reading.read([Exchange("/", {}, 200, media_type, body.encode(), True, True, None, ())])


def _chunk(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def _call(**function):
    return {"tool_calls": [{"index": 0, "id": "c", "function": function}]}


def test_a_stream_comes_to_what_the_whole_answer_has():
    usage = {"prompt_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
    parts = [{"content": "a\u2028"}, {"content": "b"}, _call(name="f", arguments='{"x"')]
    chunks = [*(_chunk(**each) for each in parts), _chunk("tool_calls", **_call(arguments=":1}"))]
    message = {"content": "a\u2028b", **_call(name="f", arguments='{"x": 1}')}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    whole = _read({"choices": [choice], "usage": usage}, media_type=JSON)
    assert _read(*chunks, {"choices": [], "usage": usage}) == whole
    assert (whole.choices[0]["calls"], whole.usage) == (
        [("f", {"x": 1})],
        {"prompt": 2, "cached": 1},
    )


def _message(*middle, first=None, last=None):
    start = {"type": "message_start", "message": {"usage": first}}
    delta = {"type": "message_delta", "delta": {}, "usage": last}
    return [start, *middle, delta, {"type": "message_stop"}]


def _response(*events):
    return [{"sequence_number": at, **each} for at, each in enumerate(events)]


_BLOCK = {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}}
_CALL = {"id": "c", "call_id": "c", "type": "function_call", "name": "f", "arguments": "{}"}
_ITEM = [{"type": f"response.output_item.{stage}", "item": _CALL} for stage in ("added", "done")]
_DELTA = {
    "type": "response.output_text.delta",
    "item_id": "c",
    "output_index": 0,
    "content_index": 0,
}


def _completed(*output, status="completed"):
    return {"type": "response.completed", "response": {"status": status, "output": list(output)}}


@pytest.mark.parametrize(
    ("events", "end", "fault"),
    [
        ([_chunk("stop")], (), r"one \[DONE\]"),
        ([_chunk("stop")], ("[DONE]", "[DONE]"), r"one \[DONE\]"),
        ([_chunk("stop"), _chunk(content="a")], ("[DONE]",), "goes on after its end"),
        ([{"id": "a"}], ("[DONE]",), "lacks the field 'choices'"),
        ([], ("{",), "not JSON"),
        ([{"id": each, "choices": []} for each in "ab"], ("[DONE]",), "differ in their ID"),
        (
            [_chunk("stop", tool_calls=[{"index": 0, "function": {}}])],
            ("[DONE]",),
            "no ID of its own",
        ),
        (_message(first={"input_tokens": 1}, last={"input_tokens": 2}), (), "other input tokens"),
        (_response(_ITEM[0] | {"output_index": 1}, _ITEM[1], _completed()), (), "output_index"),
        (_response(_ITEM[0] | {"output_index": 0}, _DELTA, _ITEM[1], _completed()), (), "no part"),
        (_message()[:-1], (), "not one message_"),
        (_message(_BLOCK), (), "never stopped"),
        (_message(_BLOCK, _BLOCK), (), "out of order"),
        (_response(_ITEM[0]), (), "not one last event"),
        (_response(_completed(status="incomplete")), (), "not that of its status"),
        (_response(_ITEM[0], _completed()), (), "not those that were added"),
        (_response(*_ITEM, _completed()), (), "other items than were streamed"),
        (_response(*_ITEM, _completed(_CALL)), (), "function_call_arguments is not done once"),
    ],
)
def test_a_stream_that_breaks_its_dialect_is_malformed(events, end, fault):
    with pytest.raises(reading.Malformed, match=fault):
        _read(*events, end=end)


def test_an_error_in_a_stream_is_its_status():
    assert _read(_chunk(content="a"), {"error": {"code": 503}}).error == 503


_SAMPLE = Sample((9,), "b", "stop", ((-1.0, 3),), "x")
_LOGPROBS = {"tokens": ["b"], "token_logprobs": [-1.0], "top_logprobs": [{"b": -1.0}]}
_CHOICE = {
    "index": 0,
    "text": "b",
    "finish_reason": "stop",
    "stop_reason": "x",
    "logprobs": _LOGPROBS,
}
_GIVEN = {"model": None, "seed": 1, "stop": ["x"], "min_tokens": 0}


def _faults(whole, sent, sample=_SAMPLE, given=_GIVEN):
    generation = Generation((8, 8), given, (sample,), {"written": 2}, False, False)
    body = json.dumps(whole).encode()
    exchange = Exchange("/", sent, 200, JSON, body, True, True, None, (generation,))
    faults = against_engine.faults_in(exchange, reading.read([exchange]), Parsers())
    return [fault.cause for fault in faults]


@pytest.mark.parametrize(
    ("choice", "given", "written", "cause"),
    [
        ({}, {}, 2, None),
        ({}, {}, 0, "written tokens"),
        ({}, {"seed": None}, 2, "seed"),
        ({}, {"min_tokens": 3}, 2, "min_tokens"),
        ({}, {"model": "adapter1"}, 2, "the adapter"),
        ({"stop_reason": None}, {}, 2, "not what the engine stopped at"),
        (
            {"logprobs": _LOGPROBS | {"token_logprobs": [-2.0]}},
            {},
            2,
            "a logprob is not the engine's",
        ),
        (
            {"logprobs": _LOGPROBS | {"tokens": ["a", "b"]}},
            {},
            2,
            "its lists of logprobs differ in length",
        ),
        (
            {"logprobs": _LOGPROBS | {"top_logprobs": [{}]}},
            {},
            2,
            "it has not as many top logprobs as were asked for",
        ),
        ({"text": "aab"}, {}, 2, "it has not one logprob for each token"),
    ],
)
def test_a_choice_is_held_to_what_the_engine_was_given_and_gave(choice, given, written, cause):
    sent = {"prompt": "aa", "echo": True, "logprobs": 1, "seed": 1, "stop": "x"}
    usage = {"prompt_tokens_details": {"created_cache_tokens": written}}
    whole = {"choices": [_CHOICE | choice], "usage": usage}
    assert _faults(whole, sent, given=_GIVEN | given) == [cause] * bool(cause)


@pytest.mark.parametrize(("number", "faults"), [(1.0, 0), (2.0, 1)])
def test_an_embedding_is_the_engine_s(number, faults):
    whole, sample = {"data": [{"index": 0, "embedding": [number]}]}, Sample(vector=(1.0,))
    assert len(_faults(whole, {"input": "aa"}, sample, {"model": None})) == faults
