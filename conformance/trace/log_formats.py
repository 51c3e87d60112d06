"""The formats that logs of requests come in. A log's first record says which it has.

A log may hold its users' text, so no error repeats a value that is not a number, and the IDs that
stand for text are counted and not hashed.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from conformance.errors import BadInput
from conformance.trace import document, log_files, values
from conformance.trace.log_units import STEP_MILLISECONDS
from conformance.trace.read import MAX_LENGTH

BYTES_IN_A_TOKEN = 4
_TOKENS_OF_TEXT_IN_AN_ID = 16
_UNSTATED_ANSWER = 256  # as `vllm bench serve` has it
_LATEST = 1e20
_IDS_IN_A_TRACE = 10**18
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_Prompt = bytes | tuple[int, ...]  # text, or token IDs


class Logged(NamedTuple):
    timestamp: float
    prompt: int
    answer: int
    ids: tuple[int, ...] = ()
    place: str = ""


class Format(NamedTuple):
    name: str
    keys: Mapping[str, Callable[[Any], object]]  # that each record has
    time_unit: str | None = None
    # Of a format that has text and no times: the prompts in a record, with their answers' lengths.
    prompts: Callable[[Mapping[str, object]], Iterator[tuple[_Prompt, int]]] | None = None


def _number(value: object) -> int | float:
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadInput("expected a number")
    return value


def _time(value: object) -> float:
    if not 0 <= (time := _number(value)) < _LATEST:
        raise BadInput(f"expected a time from 0 to {_LATEST:g}")
    return time


def _date(value: object) -> float:
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise BadInput("expected a date and time such as 2024-05-10 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _length(value: object) -> int:
    return values.whole(_number(value), 0, MAX_LENGTH)


def _prompt(value: object) -> int:
    return values.whole(_number(value), 1, MAX_LENGTH)


def _ids(value: object) -> tuple[int, ...]:
    """Hashes of 64 bits and more are cut to what a trace file takes."""
    ids = map(_number, values.many(value))
    return tuple(
        each % _IDS_IN_A_TRACE if isinstance(each, int) else values.whole(each) for each in ids
    )


def _of_type(kind: type, name: str) -> Callable[[object], object]:
    def checked(value: object) -> object:
        if not isinstance(value, kind):
            raise BadInput(f"expected {name}")
        return value

    return checked


def _text_in(value: object) -> bytes:
    """Of a turn, a message or a list of them. Images and other parts have none."""
    if isinstance(value, dict):
        return b"".join(_text_in(value.get(key)) for key in ("value", "content", "text"))
    if isinstance(value, list):
        return b"".join(map(_text_in, value))
    return normalize("NFC", value).encode(errors="replace") if isinstance(value, str) else b""


def _tokens_in(prompt: _Prompt) -> int:
    return math.ceil(len(prompt) / (BYTES_IN_A_TOKEN if isinstance(prompt, bytes) else 1))


def _limit_in(fields: Mapping[str, object], *keys: str) -> int:
    key = next((key for key in keys if fields.get(key) is not None), None)
    with values.at(key or ""):
        return _length(fields[key]) if key else _UNSTATED_ANSWER


def _of_conversation(record: Mapping[str, Any]) -> Iterator[tuple[_Prompt, int]]:
    """As `vllm bench serve` does, this takes the first turn and the answer to it."""
    asked, answered = turns[:2] if len(turns := record["conversations"]) > 1 else ("", "")
    yield _text_in(asked), _tokens_in(_text_in(answered))


def _of_prompt(record: Mapping[str, Any]) -> Iterator[tuple[_Prompt, int]]:
    yield _text_in(record["prompt"]), _limit_in(record, "output_tokens")


def _of_batch(record: Mapping[str, Any]) -> Iterator[tuple[_Prompt, int]]:
    body = values.table(record["body"])
    answer = 1 if "embeddings" in str(record["url"]) else _limit_in(body, *_LIMITS)
    given = body.get("messages") or body.get("prompt") or body.get("input")
    is_several = isinstance(given, list) and all(isinstance(each, str | list) for each in given)
    for each in given if is_several and isinstance(given, list) else [given]:
        if isinstance(each, list) and all(isinstance(token, int) for token in each):
            yield tuple(each), answer
        else:
            yield _text_in([body.get("instructions"), each]), answer


# The keys of a format with times are its time, its prompt's length and its answer's, in that order.
FORMATS = (
    Format(
        "a timed trace", {"timestamp": _time, "input_length": _prompt, "output_length": _length}
    ),
    Format(
        "BurstGPT", {"timestamp": _time, "request_tokens": _length, "response_tokens": _length}, "s"
    ),
    Format(
        "Azure's trace",
        {"timestamp": _date, "contexttokens": _length, "generatedtokens": _length},
        "s",
    ),
    Format("ShareGPT", {"conversations": _of_type(list, "a list")}, "ms", _of_conversation),
    Format(
        "an OpenAI batch",
        {"url": _of_type(str, "text"), "body": _of_type(dict, "a table")},
        "ms",
        _of_batch,
    ),
    Format("a list of prompts", {"prompt": _of_type(str, "text")}, "ms", _of_prompt),
)
_LOOKALIKES = {
    "request_throughput": "the results of `vllm bench serve`",
    "response": "the answers to a batch",
    "findings": "the result of a run",
    "messages": "bare chat requests, with no `url` and `body` around them",
}


def _nearest(keys: Collection[str]) -> Format | None:
    """A record with most of a format's keys is told which it lacks."""
    best = max(FORMATS, key=lambda each: len(each.keys.keys() & keys) / len(each.keys))
    return best if 2 * len(best.keys.keys() & keys) > len(best.keys) else None


def _unknown(what: str) -> BadInput:
    taken = "; ".join(f"{each.name} ({', '.join(each.keys)})" for each in FORMATS)
    return BadInput(
        f"it looks like {what}. A log of requests is JSON, JSON Lines or CSV, gzipped or not, "
        f"with the fields of one of these: {taken}"
    )


def format_of(path: Path) -> Format:
    with values.at(str(path)):
        if kind := log_files.other_kind(path):
            raise _unknown(kind)
        for _, fields in log_files.records(path, _nearest):
            if found := _nearest(fields):
                return found
            known = (what for key, what in _LOOKALIKES.items() if key in fields)
            raise _unknown(next(known, "JSON with other keys" if fields else "text with no header"))
        raise BadInput("it has no request")


def requests_in(path: Path, form: Format, hash_tokens: int | None) -> Iterator[Logged]:
    """Some have no prompt: they failed, or have no text."""
    size, count = tokens_per_id(form, hash_tokens) or 0, 0
    ids: dict[_Prompt, int] = {}
    with values.at(str(path)):
        for place, fields in log_files.records(path, _nearest):
            with values.at(place):
                given = {key: fields[key] for key in form.keys if key in fields}
                read = document.parsed(given, form.keys, form.keys)
                if not form.prompts:
                    with values.at("hash_ids"):
                        own = _ids(fields.get("hash_ids", []))
                    time, prompt, answer = map(read.__getitem__, form.keys)
                    yield Logged(time, prompt, answer, own, place)
                    continue
                for text, answer in form.prompts(fields):
                    width = size * (BYTES_IN_A_TOKEN if isinstance(text, bytes) else 1)
                    parts = (text[at : at + width] for at in range(0, len(text), width))
                    own = tuple(ids.setdefault(part, len(ids)) for part in parts)
                    length = _length(_tokens_in(text))
                    yield Logged(count * STEP_MILLISECONDS, length, _length(answer), own, place)
                    count += bool(length)


def tokens_per_id(form: Format, given: int | None) -> int | None:
    """None where only the log's own lengths can tell."""
    return given or (_TOKENS_OF_TEXT_IN_AN_ID if form.prompts else None)
