"""Read a TOML file as people save it, and the tables in it."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import tomli

from conformance.errors import BadInput
from conformance.trace import values

MAX_BYTES = 512 * 1024
MAX_NESTING = 16

_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"


def read(path: Path, newest_format: int) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"larger than the limit of {MAX_BYTES // 1024} KiB")
    document = _document(_decoded(raw))
    # The format comes first: a newer one may well have keys that we do not know.
    if "format" in (top := values.table(document)):
        with values.at("format"):
            if (version := values.whole(top["format"], 1)) > newest_format:
                raise BadInput(
                    f"{version} is newer than this release reads ({newest_format}); "
                    "upgrade vllm-conformance"
                )
    return document


def parsed(
    given: object, parsers: Mapping[str, Callable[[Any], object]], required: Collection[str]
) -> dict[str, Any]:
    """A table whose keys are among the parsers', each value through its own."""
    found = {}
    for key, value in values.table(given, parsers).items():
        with values.at(key):
            found[key] = parsers[key](value)
    for key in required:
        if key not in found:
            raise BadInput(f"the key {key!r} is missing")
    return found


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
    try:
        # The standard library reads TOML 1.0 alone, and takes quadratic time over a dotted key.
        document = tomli.loads(source)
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
