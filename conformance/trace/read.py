"""Read a trace file, or say where it is wrong."""

from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path

from conformance.errors import BadInput, shown
from conformance.observation.calls import HOLDS, LINKS, MEMORIES, PAUSE_MODES
from conformance.observation.facts import (
    OUTPUT_KINDS,
    Embeds,
    Image,
    Inset,
    encoded,
)
from conformance.trace import document, values
from conformance.trace.contradictions import refuse_contradictions
from conformance.trace.model import BACKENDS, FORMAT, FRONTS, Expect, Trace
from conformance.trace.ops import (
    LOADS,
    OPS,
    STOP_KINDS,
    Add,
    Append,
    Op,
    Prefix,
    Step,
    StepPrefill,
    Wait,
)
from conformance.trace.routes import REQUEST_ROUTES
from conformance.trace.settings import parse_settings, plain_value
from conformance.trace.surface import CALLS, REQUEST_FIELDS, with_nulls

MAX_OPERATIONS = 100_000
MAX_LENGTH = 1_000_000
MAX_PROMPT_TOKENS = 20_000_000
MOST_LOOKUPS = 100  # well within the steps that a connector is given to answer


def read_trace(path: Path, extra_settings: Collection[str] = ()) -> Trace:
    with values.at(str(path)):
        return _trace(document.read(path, FORMAT), extra_settings)


def _trace(top: dict[str, object], extra_settings: Collection[str]) -> Trace:
    given = document.parsed(
        top,
        {
            "format": values.whole,
            "title": values.text,
            "source": values.text,
            "model": values.model,
            "front": lambda value: values.choice(value, "front", FRONTS),
            "ops": _ops,
            "engine": lambda value: parse_settings(value, extra_settings),
            "expect": _expect,
        },
        required=("format", "ops"),
    )
    del given["format"]
    return Trace(**given)


def _ops(given: object) -> tuple[Op, ...]:
    if not isinstance(given, list):
        raise BadInput(f"expected a list of operations, got {shown(given)}")
    ops = []
    expanded = tokens = 0
    for number, entry in enumerate(given, 1):
        with values.at(f"operation {number}"):
            ops.append(op := read_op(entry))
            copies = (op.count or 1) * op.n if isinstance(op, Add) else 1
            expanded += op.times if isinstance(op, Step | StepPrefill) else copies
            expanded += op.seconds if isinstance(op, Wait) else 0
            tokens += copies * op.prompt if isinstance(op, Add | Append) else 0
            tokens += copies * sum(op.more_prompts) if isinstance(op, Add) else 0
            if expanded > MAX_OPERATIONS:
                raise BadInput(f"expands past the limit of {MAX_OPERATIONS:,} operations")
            if tokens > MAX_PROMPT_TOKENS:
                raise BadInput(f"expands past the limit of {MAX_PROMPT_TOKENS:,} prompt tokens")
    return tuple(ops)


def read_op(entry: object) -> Op:
    given = values.table(entry)
    if "op" not in given:
        values.table(given, ("op", *_FIELDS))
        raise BadInput("the key 'op' is missing")
    kind = OPS[values.choice(given["op"], "operation", OPS)]
    values.table(given, ("op", *(field.name for field in fields(kind))))
    del given["op"]
    required = [field.name for field in fields(kind) if field.default is MISSING]
    op = kind(**document.parsed(given, _FIELDS, required))
    refuse_contradictions(op)
    return op


def _insets(kind: type[Inset], given: object) -> tuple[Inset, ...]:
    parsers = {"id": _length, "at": _length, "tokens": _positive}
    insets = (kind(**document.parsed(each, parsers, parsers)) for each in values.many(given))
    return tuple(sorted(insets, key=lambda inset: inset.at))


def _prefix(given: object) -> Prefix:
    parsers: dict[str, Callable[[object], object]] = {"of": values.request_id, "tokens": _length}
    return Prefix(**document.parsed(given, parsers, required=parsers))


def _params(given: object) -> str:
    params = {}
    for name, value in values.table(given).items():
        with values.at(name):
            if name in REQUEST_FIELDS.by_hand:
                raise BadInput("this is set by the request's other fields")
            params[name] = plain_value(value)
    return _as_json(params)


def _body(given: object) -> str:
    """Its texts are sent as they are, spaces and all."""
    return _as_json(with_nulls(values.table(given)))


def _verbatim(given: object) -> str:
    return values.text(given) and str(given)


def _as_json(table: dict[str, object]) -> str:
    try:
        return encoded(table)
    except TypeError:
        raise BadInput("expected numbers, flags, text, lists and tables") from None


def _length(value: object) -> int:
    return values.whole(value, 0, MAX_LENGTH)


def _positive(value: object) -> int:
    return values.whole(value, 1, MAX_LENGTH)


_FIELDS: dict[str, Callable[[object], object]] = {
    "id": values.request_id,
    "prompt": _length,
    "max_tokens": _positive,
    "count": _positive,
    "n": _positive,
    "priority": values.whole,
    "stop_after": _positive,
    "prefix": _prefix,
    "resumable": values.flag,
    "salt": _length,
    "adapter": _length,
    "outputs": lambda value: values.choice(value, "kind of outputs", OUTPUT_KINDS),
    "mode": lambda value: values.choice(value, "mode of pausing", PAUSE_MODES),
    "images": partial(_insets, Image),
    "embeds": partial(_insets, Embeds),
    "per_token": values.flag,
    **dict.fromkeys(("remote", "bad_block", "rank"), _length),
    "load": lambda value: values.choice(value, "kind of load", LOADS),
    "unsure": lambda value: values.whole(value, 0, MOST_LOOKUPS),
    **dict.fromkeys(("sends", "prefill", "lost", "loads"), values.flag),
    "seconds": _positive,
    "link": lambda value: values.choice(value, "link", LINKS),
    "hash_ids": lambda given: tuple(map(values.whole, values.many(given))),
    "hash_tokens": lambda value: values.whole(value, 1, MAX_LENGTH),
    "hang_up_after": _length,
    "stop_on": lambda value: values.choice(value, "kind of stop", STOP_KINDS),
    "grammar": values.flag,
    "penalties": values.flag,
    "reports_hits": values.flag,
    "skips_cache": values.flag,
    "fails": values.flag,
    "clear_cache": values.flag,
    "sleep": values.flag,
    "level": lambda value: values.whole(value, 0, 2),
    **dict.fromkeys(("generation", "lasting", "slow_send"), values.flag),
    "only": lambda value: values.choice(value, "part of memory", MEMORIES),
    "name": values.request_id,
    "weights": _positive,
    "method": lambda value: values.choice(value, "method", CALLS),
    "params": _params,
    "held_at": lambda value: values.choice(value, "place to be held at", HOLDS),
    "held_after": _length,
    "route": lambda value: values.choice(value, "route", REQUEST_ROUTES),
    "body": _body,
    "more_prompts": lambda given: tuple(map(_length, values.many(given))),
    **dict.fromkeys(("as_text", "twice"), values.flag),
    "says": _verbatim,
    "request_id": values.request_id,
    "times": _positive,
    **dict.fromkeys(("force", "offloaded", "reads", "hold", "hang_up", "mid_step"), values.flag),
}


def _texts(given: object) -> tuple[str, ...]:
    return tuple(map(values.text, values.many(given)))


def _expect(given: object) -> Expect:
    parsers: dict[str, Callable[[object], object]] = {
        "invariant": values.invariant,
        "kind": values.text,
        "cause": values.text,
        "same_bug_as": values.text,
        "vllm": values.ranges,
        "needs": _texts,
        "takes": _texts,
        "other_causes": _texts,
        "backends": lambda value: tuple(
            values.choice(v, "backend", BACKENDS) for v in values.many(value)
        ),
    }
    return Expect(**document.parsed(given, parsers, required=()))
