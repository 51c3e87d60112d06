"""Request logs in the Mooncake format: JSON Lines, one request to a line, read as a stream."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

from conformance.trace import document, values
from conformance.trace.errors import BadInput
from conformance.trace.ops import Abort, Add, Op, Step
from conformance.trace.read import MAX_LENGTH

SUFFIX = ".jsonl"
STEP_MILLISECONDS = 30
_LONGEST_LINE = 1 << 20
_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")


class Line(NamedTuple):
    milliseconds: float
    add: Add


def longest_request(path: Path) -> int:
    """In tokens, with its answer. Reading it all also finds any bad line."""
    if not (longest := max((e.add.prompt + e.add.max_tokens for e in lines(path)), default=0)):
        raise BadInput(f"{path}: it has no request")
    return longest


def lines(path: Path) -> Iterator[Line]:
    # IDs that differ only in their last digits would pass for one burst.
    names = (f"r{count}_" for count in itertools.count(1))
    with values.at(str(path)):
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                    if text.strip():
                        with values.at(f"line {number}"):
                            line = _line(next(names), text)
                        yield line
        except OSError as error:
            raise BadInput(f"cannot be read: {error.strerror}") from None


def operations(path: Path, abort_share: float, seed: int) -> Iterator[Op]:
    """Requests come in the file's order, with a step for each 30 ms between them."""
    random, now = Random(seed), None
    aborts: dict[int, list[Abort]] = {}  # by the step before which they come
    for milliseconds, add in lines(path):
        due = int(milliseconds // STEP_MILLISECONDS)
        now = due if now is None else now
        for step in (*sorted(step for step in aborts if step < due), due):
            if step > now:
                yield Step(step - now)
                now = step
            yield from aborts.pop(step, ())
        yield add
        if random.random() < abort_share:
            aborts.setdefault(now + random.randint(1, add.max_tokens), []).append(Abort(add.id))
    for step in sorted(aborts):
        yield Step(step - (now or 0))
        yield from aborts[step]
        now = step


def _line(name: str, text: str) -> Line:
    try:
        given = values.table(json.loads(text))
    except (ValueError, RecursionError) as error:
        what = error.msg if isinstance(error, json.JSONDecodeError) else "too large or too deep"
        raise BadInput(f"not valid JSON in UTF-8: {what}") from None
    parsers = dict(zip(_KEYS, (_time, _prompt, _answer, _ids), strict=True))
    read = document.parsed({key: given[key] for key in _KEYS if key in given}, parsers, _KEYS)
    time, prompt, answer, ids = map(read.__getitem__, _KEYS)
    return Line(time, Add(name, prompt, answer, hash_ids=ids).with_prompt(prompt))


def _time(value: object) -> float:
    return values.whole(
        round(value) if isinstance(value, float) and abs(value) < 1e17 else value, 0
    )


def _prompt(value: object) -> int:
    return values.whole(value, 1, MAX_LENGTH)


def _answer(value: object) -> int:
    """A request that was given nothing still had its prompt computed."""
    return max(1, values.whole(value, 0, MAX_LENGTH))


def _ids(value: object) -> tuple[int, ...]:
    return tuple(map(values.whole, values.many(value)))
