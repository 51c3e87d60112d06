"""Read a response as a client does, whatever its dialect, and join a stream into one answer."""

import builtins
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.observation.clients import EVENTS, JSON, Exchange, data_in

_DONE = "[DONE]"
_JOINED = ("text", "content", "reasoning", "name", "arguments", "thinking", "partial_json")
# In vLLM's own words.
_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls"}
_REASONS |= {"max_tokens": "length", "max_output_tokens": "length", "completed": "stop"}
_AS_THEY_ARE = ("text", "token_ids", "prompt_token_ids", "usage")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Malformed(Exception):
    """Its text is a finding's cause."""


@dataclass
class Reply:
    # Each has what it has of: text, reasoning, calls, token_ids, logprobs and finish_reason.
    choices: dict[int, dict[str, Any]] = field(default_factory=dict)
    usage: dict[str, int] = field(default_factory=dict)  # prompt, completion, total, cached, ...
    indices: list[int] | None = None  # of its embeddings or scores
    vectors: dict[int, tuple[float, ...]] = field(default_factory=dict)  # those given as numbers
    has_items: bool = False  # in place of choices, as a response or Anthropic's message has
    error: int | None = None  # the status, which a stream can give only in an event


def read(exchanges: Sequence[Exchange]) -> Reply:
    """One exchange, or each of those that have turned a stream's chunks into text."""
    try:
        return _read(exchanges)
    except KeyError as missing:
        raise Malformed(f"it lacks the field {missing}") from None


def _read(exchanges: Sequence[Exchange]) -> Reply:
    last = exchanges[-1]
    if last.status != 200:
        return Reply(error=last.status)
    if last.sent.get("generate_chunk"):
        return _of_chunks(_json(each.body)["chunk"] for each in exchanges)
    if last.media_type != EVENTS:
        whole = _json(last.body) if last.media_type == JSON else None
        if not isinstance(whole, dict):
            return Reply()
        is_typed = whole.get("object") == "response" or whole.get("type") == "message"
        return (_of_items if is_typed else _of_choices)(whole)
    data = data_in(last.body)
    events = [_json(each) for each in data if each != _DONE]
    # Some dialects give an error no number, and vLLM carries it there in an exception of its own.
    raised = last.raised
    is_accident = raised and raised.error in vars(builtins) and not raised.is_deliberate
    unnumbered = 500 if is_accident else 400
    for error in filter(None, (_error_in(each, unnumbered) for each in events)):
        return Reply(error=error)
    if events and "type" in events[0]:
        return _of_response(events) if "sequence_number" in events[0] else _of_message(events)
    if data[-1:] != [_DONE] or len(data) != len(events) + 1:
        raise Malformed("the stream does not end with one [DONE]")
    return _of_chunks(events)


def _json(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Malformed("it is not JSON") from None


def _error_in(event: dict[str, Any], unnumbered: int) -> int | None:
    error = event.get("error") or (event.get("response") or {}).get("error")
    if not error and event.get("type") not in ("error", "response.failed"):
        return None
    code = (error or event).get("code")
    return code if isinstance(code, int) else unnumbered


def _join(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for key, value in part.items():
        if value is None:
            continue
        if key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in value:
                if call["index"] > len(calls):
                    raise Malformed("a tool call's index skips one")
                calls += [{}] * (call["index"] == len(calls))
                _join(calls[call["index"]], call)
        elif isinstance(value, dict):
            _join(whole.setdefault("message" if key == "delta" else key, {}), value)
        elif key in whole and (isinstance(value, list) or key in _JOINED):
            whole[key] = whole[key] + value
        else:
            whole[key] = value


def _of_chunks(chunks: Iterable[dict[str, Any]]) -> Reply:
    choices: dict[int, dict[str, Any]] = {}
    usage, names = None, set()
    for chunk in chunks:
        names.add((chunk.get("id"), chunk.get("model")))
        if len(names) > 1:
            raise Malformed("its chunks differ in their ID or model")
        for part in chunk["choices"]:
            if (choice := choices.setdefault(part["index"], {})).get("finish_reason"):
                raise Malformed("a choice goes on after its end")
            _join(choice, part)
            if chunk.get("usage"):
                choice["usage"] = chunk["usage"].get("completion_tokens")
        # One that comes with a choice counts that choice alone.
        usage = usage if chunk["choices"] else chunk.get("usage")
    return _of_choices({"choices": list(choices.values()), "usage": usage})


def _of_choices(whole: dict[str, Any]) -> Reply:
    reply = Reply(usage=_usage(whole.get("usage") or {}))
    if "data" in whole and all("index" in each for each in whole["data"]):
        reply.indices = sorted(each["index"] for each in whole["data"])
        embeddings = {each["index"]: each.get("embedding") for each in whole["data"]}
        reply.vectors = {at: _singles(e) for at, e in embeddings.items() if isinstance(e, list)}
    for choice in whole.get("choices", ()):
        if choice["index"] in reply.choices:
            raise Malformed("two choices have one index")
        message = choice.get("message")
        said = reply.choices[choice["index"]] = {
            key: choice[key] for key in _AS_THEY_ARE if choice.get(key) is not None
        }
        said |= {key: choice.get(key) for key in ("finish_reason", "stop_reason")}
        said["logprobs"] = _without_nulls(choice.get("logprobs"))
        if message is not None:
            said["role"] = message.get("role")
            calls = message.get("tool_calls") or ()
            _check_ids(calls, "id")
            functions = (call["function"] for call in calls)
            said["calls"] = [_call(each.get("name"), each.get("arguments")) for each in functions]
            said["text"], said["reasoning"] = message.get("content") or "", message.get("reasoning")
    return reply


def _check_ids(calls: Sequence[dict[str, Any]], key: str) -> None:
    """A client gives each result back under its call's ID."""
    if len({each[key] for each in calls if each.get(key)}) < len(calls):
        raise Malformed("a tool call has no ID of its own")


def _without_nulls(logprobs: dict[str, Any] | None) -> dict[str, Any]:
    """A stream leaves out what a whole answer has as null."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            # Only some routes give the bytes of a token that is named by its ID.
            left = ("bytes",) if str(value.get("token")).startswith("token_id:") else ()
            return {k: bare(v) for k, v in value.items() if v not in (None, []) and k not in left}
        return list(map(bare, value)) if isinstance(value, list) else value

    return dict(bare(logprobs or {}))


def _call(name: str | None, arguments: Any) -> tuple[str | None, object]:
    try:
        return name, json.loads(arguments or "{}") if not isinstance(arguments, dict) else arguments
    except ValueError:
        return name, arguments


def _usage(given: dict[str, Any]) -> dict[str, int]:
    flat = dict(given)
    for key in given:
        flat |= given[key] if key.endswith("_details") and given[key] else {}
    names = {
        "prompt": ("prompt_tokens", "input_tokens"),
        "completion": ("completion_tokens", "output_tokens"),
        "total": ("total_tokens",),
        "cached": ("cached_tokens", "cache_read_input_tokens"),
        "written": ("created_cache_tokens", "cache_write_tokens", "cache_creation_input_tokens"),
        "reasoning": ("reasoning_tokens",),
    }
    usage = {ours: flat[key] for ours in names for key in names[ours] if flat.get(key) is not None}
    # Anthropic's count of the input leaves these out.
    for key in ("cache_read_input_tokens", "cache_creation_input_tokens"):
        usage |= {"prompt": usage["prompt"] + flat[key]} if flat.get(key) else {}
    return usage


def _pieces(items: Iterable[dict[str, Any]], *types: str) -> Iterator[dict[str, Any]]:
    for item in items:
        yield from (
            [item] if item.get("type") in types else _pieces(item.get("content") or (), *types)
        )


def _of_items(whole: dict[str, Any]) -> Reply:
    """The Responses API's output, or the content of Anthropic's message."""
    items = whole.get("output") or whole.get("content") or ()
    reason = (whole.get("incomplete_details") or {}).get("reason") or whole.get("status")
    reason = reason or whole.get("stop_reason") or ""
    texts = list(_pieces(items, "output_text", "text"))
    thoughts = _pieces(items, "reasoning_text", "thinking")
    _check_ids(list(_pieces(items, "function_call")), "call_id")
    _check_ids(list(_pieces(items, "tool_use")), "id")
    said = {
        "text": "".join(each.get("text", "") for each in texts),
        "reasoning": "".join(each.get("text") or each.get("thinking") or "" for each in thoughts),
        "calls": [
            _call(
                each.get("name"),
                each.get("partial_json") or each.get("arguments", each.get("input")),
            )
            for each in _pieces(items, "function_call", "tool_use")
        ],
        "logprobs": _without_nulls(
            {"content": [p for t in texts for p in t.get("logprobs") or ()]}
        ),
        "finish_reason": _REASONS.get(reason, reason),
        "stop_reason": whole.get("stop_sequence"),
    }
    return Reply({0: said}, _usage(whole.get("usage") or {}), has_items=True)


def _of_message(events: list[dict[str, Any]]) -> Reply:
    kinds = [event["type"] for event in events]
    for kind, place in (("message_start", 0), ("message_delta", -2), ("message_stop", -1)):
        if kinds.count(kind) != 1 or kinds[place] != kind:
            raise Malformed(f"the stream has not one {kind}, in its place")
    blocks: list[dict[str, Any]] = []
    is_open = False
    for event in events[1:-2]:
        if (opens := event["type"] == "content_block_start") == is_open:
            raise Malformed("a content block's events are out of order")
        if opens:
            blocks.append(event["content_block"])
        if event["index"] != len(blocks) - 1:
            raise Malformed("a content block has another's index")
        _join(blocks[-1], {k: v for k, v in event.get("delta", {}).items() if k != "type"})
        is_open = event["type"] != "content_block_stop"
    if is_open:
        raise Malformed("a content block is never stopped")
    first = events[0]["message"].get("usage") or {}
    usage = first | (events[-2].get("usage") or {})
    if first.get("input_tokens") != usage.get("input_tokens"):
        raise Malformed("its first and last events count other input tokens")
    return _of_items({"content": blocks, "usage": usage, **events[-2]["delta"]})


def _check_places(events: list[dict[str, Any]]) -> None:
    """A client keeps a list of the items, and of each one's parts, and indexes those."""
    items: list[str | None] = []
    parts: list[int] = []
    for event in (each for each in events if "output_index" in each):
        place, name = event["output_index"], event.get("item_id") or event["item"].get("id")
        if event["type"] == "response.output_item.added":
            items.append(name)
            parts.append(0)
        if items[place : place + 1] != [name]:
            raise Malformed("an event's output_index is not its item's")
        parts[place] += "content_index" in event and event["type"].endswith("_part.added")
        if event.get("content_index", -1) >= parts[place]:
            raise Malformed("an event's content_index is of no part that was added")


def _of_response(events: list[dict[str, Any]]) -> Reply:
    if [event["sequence_number"] for event in events] != list(range(len(events))):
        raise Malformed("its events are not numbered in order")
    if [each for each in events if each["type"] in _LAST_EVENTS] != events[-1:]:
        raise Malformed("the stream has not one last event")
    whole = events[-1]["response"]
    if events[-1]["type"] != f"response.{whole['status']}":
        raise Malformed("its last event is not that of its status")
    of_kind: Callable[[str], list[dict[str, Any]]] = lambda kind: [  # noqa: E731
        each for each in events if each["type"] == f"response.{kind}"
    ]
    done = [each["item"] for each in of_kind("output_item.done")]
    if [each["item"].get("id") for each in of_kind("output_item.added")] != [
        i.get("id") for i in done
    ]:
        raise Malformed("the items that are done are not those that were added")
    _check_places(events)
    if _without_nulls({"items": done}) != _without_nulls({"items": whole["output"]}):
        raise Malformed("its last event has other items than were streamed")
    for item in done:
        for kind, key, pieces in (
            ("output_text", "text", _pieces([item], "output_text")),
            ("reasoning_text", "text", _pieces([item], "reasoning_text")),
            ("function_call_arguments", "arguments", _pieces([item], "function_call")),
        ):
            texts = [each[key] for each in pieces]
            deltas, ends = (
                [each for each in of_kind(f"{kind}.{stage}") if each["item_id"] == item["id"]]
                for stage in ("delta", "done")
            )
            if [each[key] for each in ends] != texts:
                raise Malformed(f"an item's {kind} is not done once, as the item has it")
            if deltas and "".join(each["delta"] for each in deltas) != "".join(texts):
                raise Malformed(f"the deltas of an item's {kind} do not add up to it")
    return _of_items(whole)


def _singles(numbers: list[Any]) -> tuple[float, ...]:
    """A server writes only as many digits as tell one float32 from the next."""
    return tuple(array("f", [x])[0] if isinstance(x, float) else x for x in numbers)
