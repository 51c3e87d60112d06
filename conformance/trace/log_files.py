"""The records in a file of requests: JSON Lines, a JSON array or a CSV table, gzipped or not."""

import csv
import gzip
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from conformance.errors import BadInput
from conformance.trace import values

_GZIPPED = ".gz"
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_OTHER_FILES = {
    ".parquet": "a Parquet file",
    ".xlsx": "an Excel workbook",
    ".zip": "a zip archive",
    ".tar": "a tar archive",
    ".log": "a server's own log",
}
_LONGEST_LINE = 1 << 26
_ROWS_ABOVE_A_HEADER = 10
Record = tuple[str, dict[str, object]]  # its place in the file, and its fields


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(_GZIPPED)).suffix


def is_log(path: Path) -> bool:
    return path.suffix.lower() == _GZIPPED or _suffix(path) in (*_SUFFIXES, *_OTHER_FILES)


def other_kind(path: Path) -> str | None:
    return _OTHER_FILES.get(_suffix(path))


def records(path: Path, is_header: Callable[[Collection[str]], object]) -> Iterator[Record]:
    opened = gzip.open if path.suffix.lower() == _GZIPPED else open
    try:
        with opened(path, "rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with opened(path, "rt", encoding=encoding, errors="replace") as file:
            first = next(filter(None, map(str.strip, _lines(file))), "")
            file.seek(0)
            if first.startswith("[") or first == "{":
                yield from _of_document(_json(file.read()))
            elif first.startswith("{"):
                yield from _of_lines(file)
            else:
                yield from _of_table(file, is_header)
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        why = "it is not a whole gzip file" if _is_of_gzip(error) else error.args[-1]
        raise BadInput(f"cannot be read: {why}") from None


def _is_of_gzip(error: Exception) -> bool:
    return isinstance(error, gzip.BadGzipFile | EOFError | zlib.error)


def _lines(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.readline(_LONGEST_LINE), "")


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        what = error.msg if isinstance(error, json.JSONDecodeError) else "too large or too deep"
        raise BadInput(f"not valid JSON in UTF-8: {what}") from None


def _fields(given: object) -> dict[str, object]:
    if not isinstance(given, dict):
        raise BadInput("expected a table of a request's fields")
    return values.table(given)


def _of_document(document: object) -> Iterator[Record]:
    for number, entry in enumerate(document if isinstance(document, list) else [document], 1):
        with values.at(place := f"entry {number}"):
            fields = _fields(entry)
        yield place, fields


def _of_lines(file: IO[str]) -> Iterator[Record]:
    for number, text in enumerate(_lines(file), 1):
        if text.strip():
            with values.at(place := f"line {number}"):
                fields = _fields(_json(text))
            yield place, fields


def _of_table(file: IO[str], is_header: Callable[[Collection[str]], object]) -> Iterator[Record]:
    lines = _lines(file)
    top = list(islice(lines, _ROWS_ABOVE_A_HEADER + 1))
    delimiter = max(",;\t|", key="".join(top).count)
    rows, header = csv.reader(chain(top, lines), delimiter=delimiter, skipinitialspace=True), None
    for row in rows:
        if not any(cells := [cell.strip() for cell in row]):
            continue
        names = ["_".join(cell.lower().replace("-", " ").split()) for cell in cells]
        if is_header(names):
            header = names
        elif header:
            if any(cells[len(header) :]):
                raise BadInput(f"line {rows.line_num}: it has more cells than the header")
            yield f"line {rows.line_num}", dict(zip(header, cells, strict=False))
        elif rows.line_num >= len(top):
            yield "line 1", {}
