"""Read a trace file, or say where it is wrong."""

import json
import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from conformance.trace import values
from conformance.trace.errors import BadInput, shown
from conformance.trace.model import BACKENDS, FORMAT, FRONTS, INVARIANTS, Expect, Trace
from conformance.trace.ops import OPS, Add, Append, Op, Prefix, Step
from conformance.trace.settings import parse_settings

MAX_BYTES = 512 * 1024
MAX_NESTING = 16
MAX_OPERATIONS = 100_000
MAX_LENGTH = 1_000_000
MAX_PROMPT_TOKENS = 20_000_000

_KEYS = ("format", "title", "source", "model", "front", "ops", "engine", "expect")
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
# tomllib takes quadratic time over a long dotted key, so those are refused unparsed.
_LONG_DOTTED_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
)


def read_trace(path: Path, extra_settings: Collection[str] = ()) -> Trace:
    with values.at(str(path)):
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise BadInput(f"cannot be read: {error.strerror}") from None
        if len(raw) > MAX_BYTES:
            raise BadInput(f"larger than the limit of {MAX_BYTES // 1024} KiB")
        return _trace(_document(_decoded(raw)), extra_settings)


def _decoded(raw: bytes) -> str:
    # JSON's detection suits TOML too: a byte order mark, or the zero bytes beside ASCII.
    encoding = json.detect_encoding(raw)
    try:
        # Text copied from a web page comes with no-break spaces, which TOML does not allow.
        return re.sub(r"\r+\n?", "\n", raw.decode(encoding)).replace("\xa0", " ")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line}: not valid {encoding.upper()}; save it as UTF-8") from None


def _document(source: str) -> dict[str, object]:
    if _LONG_DOTTED_KEY.search(source):
        raise BadInput(_TOO_DEEP)
    try:
        document = tomllib.loads(source)
    except RecursionError:
        raise BadInput(_TOO_DEEP) from None
    except ValueError as error:
        raise BadInput(f"not valid TOML: {error}") from None
    level: list[object] = [document]
    for _ in range(MAX_NESTING + 1):
        level = [
            item
            for held in level
            if isinstance(held, dict | list)
            for item in (held.values() if isinstance(held, dict) else held)
        ]
    if level:
        raise BadInput(_TOO_DEEP)
    return document


def _trace(document: dict[str, object], extra_settings: Collection[str]) -> Trace:
    # The format comes first: a newer one may well have keys that we do not know.
    if "format" in (top := values.table(document)):
        with values.at("format"):
            if (version := values.whole(top["format"], 1)) > FORMAT:
                raise BadInput(
                    f"{version} is newer than this release reads ({FORMAT}); "
                    "upgrade vllm-conformance"
                )
    given = _parsed(
        values.table(document, _KEYS),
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


def _parsed(
    given: dict[str, object],
    parsers: dict[str, Callable[[object], object]],
    required: Collection[str],
) -> dict[str, Any]:
    parsed = {}
    for key, value in given.items():
        with values.at(key):
            parsed[key] = parsers[key](value)
    for key in required:
        if key not in parsed:
            raise BadInput(f"the key {key!r} is missing")
    return parsed


def _ops(given: object) -> tuple[Op, ...]:
    if not isinstance(given, list):
        raise BadInput(f"expected a list of operations, got {shown(given)}")
    ops = []
    expanded = tokens = 0
    for number, entry in enumerate(given, 1):
        with values.at(f"operation {number}"):
            ops.append(op := _op(entry))
            copies = (op.count or 1) * op.n if isinstance(op, Add) else 1
            expanded += op.times if isinstance(op, Step) else copies
            tokens += copies * op.prompt if isinstance(op, Add | Append) else 0
            if expanded > MAX_OPERATIONS:
                raise BadInput(f"expands past the limit of {MAX_OPERATIONS:,} operations")
            if tokens > MAX_PROMPT_TOKENS:
                raise BadInput(f"expands past the limit of {MAX_PROMPT_TOKENS:,} prompt tokens")
    return tuple(ops)


def _op(entry: object) -> Op:
    given = values.table(entry)
    if "op" not in given:
        values.table(given, ("op", *_FIELDS))
        raise BadInput("the key 'op' is missing")
    kind = OPS[values.choice(given["op"], "operation", OPS)]
    values.table(given, ("op", *(field.name for field in fields(kind))))
    del given["op"]
    required = [field.name for field in fields(kind) if field.default is MISSING]
    op = kind(**_parsed(given, _FIELDS, required))
    if isinstance(op, Add):
        if op.prefix and op.prefix.tokens > op.prompt:
            raise BadInput(f"a prefix of {op.prefix.tokens} does not fit a prompt of {op.prompt}")
        if op.resumable and op.n > 1:
            raise BadInput("a resumable request cannot have n above 1")
    return op


def _prefix(given: object) -> Prefix:
    parsers: dict[str, Callable[[object], object]] = {"of": values.request_id, "tokens": _length}
    return Prefix(**_parsed(values.table(given, parsers), parsers, required=parsers))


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
    "times": _positive,
    "force": values.flag,
}


def _expect(given: object) -> Expect:
    parsers: dict[str, Callable[[object], object]] = {
        "invariant": lambda value: values.choice(value, "invariant", INVARIANTS),
        "kind": values.text,
        "cause": values.text,
        "vllm": _ranges,
        "backends": lambda value: tuple(
            values.choice(v, "backend", BACKENDS) for v in _many(value)
        ),
    }
    return Expect(**_parsed(values.table(given, parsers), parsers, required=()))


def _many(given: object) -> list[object]:
    return given if isinstance(given, list) else [given]


def _ranges(given: object) -> tuple[str, ...]:
    ranges = tuple(map(values.text, _many(given)))
    for spelled in ranges:
        try:
            SpecifierSet(spelled)
        except InvalidSpecifier:
            raise BadInput(
                f"{shown(spelled)} is not a version specifier such as '>=0.6.5,<=0.7.3'"
            ) from None
    return ranges
