"""Request logs in the Mooncake format: JSON Lines, one request to a line, read as a stream.

A log may hold its users' text by mistake, so no error repeats a value that is not a number.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

from conformance.errors import BadInput
from conformance.trace import document, log_units, values
from conformance.trace.log_units import MILLISECONDS_IN, STEP_MILLISECONDS, Shape
from conformance.trace.ops import HASHED_TOKENS, Abort, Add, Op, Step
from conformance.trace.read import MAX_LENGTH

SUFFIX = ".jsonl"
_LONGEST_LINE = 1 << 20
_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")
_LATEST = 1e20
_IDS_IN_A_TRACE = 10**18


class Log(NamedTuple):
    path: Path
    hash_tokens: int
    time_unit: str
    requests: int
    seconds: float  # from its first request to its last
    longest: int  # request with its answer, in tokens


class _Line(NamedTuple):
    number: int
    timestamp: float
    prompt: int
    answer: int
    ids: tuple[int, ...]


def survey(path: Path, hash_tokens: int | None = None, time_unit: str | None = None) -> Log:
    """Check every line, and settle the units that are not given."""
    shapes, longest = [], 0
    for line in _lines(path):
        shapes.append(Shape(line.number, line.timestamp, line.prompt, len(line.ids)))
        longest = max(longest, line.prompt + line.answer)
    with values.at(str(path)):
        if not shapes:
            raise BadInput("it has no request")
        hash_tokens = hash_tokens or log_units.tokens_per_id(shapes)
        log_units.refuse_spare_ids(shapes, hash_tokens)
        time_unit = time_unit or log_units.time_unit(shapes, hash_tokens)
    times = [shape.timestamp for shape in shapes]
    seconds = (max(times) - min(times)) * MILLISECONDS_IN[time_unit] / 1000
    return Log(path, hash_tokens, time_unit, len(shapes), seconds, longest)


def operations(log: Log, abort_share: float, seed: int) -> Iterator[Op]:
    """Requests come in the file's order, with a step for each 30 ms between them."""
    random, now = Random(seed), None
    aborts: dict[int, list[Abort]] = {}  # by the step before which they come
    size = None if log.hash_tokens == HASHED_TOKENS else log.hash_tokens
    for count, line in enumerate(_lines(log.path), 1):
        due = round(line.timestamp * MILLISECONDS_IN[log.time_unit]) // STEP_MILLISECONDS
        now = due if now is None else now
        for step in (*sorted(step for step in aborts if step < due), due):
            if step > now:
                yield Step(step - now)
                now = step
            yield from aborts.pop(step, ())
        # IDs that differ only in their last digits would pass for one burst.
        add = Add(f"r{count}_", line.prompt, line.answer, hash_ids=line.ids, hash_tokens=size)
        yield add
        if random.random() < abort_share:
            aborts.setdefault(now + random.randint(1, add.max_tokens), []).append(Abort(add.id))
    for step in sorted(aborts):
        yield Step(step - (now or 0))
        yield from aborts[step]
        now = step


def _lines(path: Path) -> Iterator[_Line]:
    with values.at(str(path)):
        try:
            with path.open("rb") as start:
                encoding = json.detect_encoding(start.read(4))
            with path.open(encoding=encoding, errors="replace") as file:
                for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                    if text.strip():
                        with values.at(f"line {number}"):
                            line = _line(number, text)
                        yield line
        except OSError as error:
            raise BadInput(f"cannot be read: {error.strerror}") from None


def _line(number: int, text: str) -> _Line:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        what = error.msg if isinstance(error, json.JSONDecodeError) else "too large or too deep"
        raise BadInput(f"not valid JSON in UTF-8: {what}") from None
    if not isinstance(given, dict):
        raise BadInput(f"expected a table with {', '.join(_KEYS)}")
    given = values.table(given)
    parsers = dict(zip(_KEYS, (_time, _prompt, _answer, _ids), strict=True))
    read = document.parsed({key: given[key] for key in _KEYS if key in given}, parsers, _KEYS)
    return _Line(number, *map(read.__getitem__, _KEYS))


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


def _prompt(value: object) -> int:
    return values.whole(_number(value), 1, MAX_LENGTH)


def _answer(value: object) -> int:
    """A request that was given nothing still had its prompt computed."""
    return max(1, values.whole(_number(value), 0, MAX_LENGTH))


def _ids(value: object) -> tuple[int, ...]:
    """Hashes of 64 bits and more are cut to what a trace file takes."""
    ids = map(_number, values.many(value))
    return tuple(
        each % _IDS_IN_A_TRACE if isinstance(each, int) else values.whole(each) for each in ids
    )
