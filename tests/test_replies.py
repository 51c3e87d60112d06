"""`response-contract` reads responses as a client does, with no engine."""

import json

import pytest

from conformance.check.responses import reading
from conformance.observation.clients import EVENTS, JSON, Exchange


def _read(*events, end=("[DONE]",), media_type=EVENTS):
    lines = [f"data: {each}\n\n" for each in (*map(json.dumps, events), *end)]
    body = "".join(lines) if media_type == EVENTS else json.dumps(events[0])
    return reading.read([Exchange("/", {}, 200, media_type, body.encode(), True, True, None, ())])


def _chunk(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def _call(**function):
    return {"tool_calls": [{"index": 0, "function": function}]}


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


def _message(*middle):
    start = {"type": "message_start", "message": {}}
    return [start, *middle, {"type": "message_delta", "delta": {}}, {"type": "message_stop"}]


def _response(*events):
    return [{"sequence_number": at, **each} for at, each in enumerate(events)]


_BLOCK = {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}}
_CALL = {"id": "c", "type": "function_call", "name": "f", "arguments": "{}"}
_ITEM = [{"type": f"response.output_item.{stage}", "item": _CALL} for stage in ("added", "done")]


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
