"""Which findings are known: those of the shipped fixtures, and those in a user's own file."""

from collections.abc import Callable, Iterable
from pathlib import Path

from conformance.findings import KnownEntry, Result, Signature, in_range, known_signatures
from conformance.trace import document, values
from conformance.trace.errors import BadInput, shown
from conformance.trace.fixtures import shipped_fixtures

FORMAT = 1


def known_for(
    version: str, entries: Iterable[KnownEntry] = (), uses_fixtures: bool = True
) -> dict[Signature, str]:
    """Each known signature, with its fixture's name or the user's reason."""
    known = known_signatures(shipped_fixtures(), version) if uses_fixtures else {}
    return known | {entry.signature: entry.reason for entry in _for_release(version, entries)}


def quiet_entries(version: str, entries: Iterable[KnownEntry], result: Result) -> list[KnownEntry]:
    fired = {finding.signature for finding in result.findings}
    return [entry for entry in _for_release(version, entries) if entry.signature not in fired]


def _for_release(version: str, entries: Iterable[KnownEntry]) -> list[KnownEntry]:
    return [entry for entry in entries if not entry.vllm or in_range(version, entry.vllm)]


def read_known(path: Path) -> tuple[KnownEntry, ...]:
    with values.at(str(path)):
        top = document.read(path, FORMAT)
        if not top:
            return ()
        parsers: dict[str, Callable[[object], object]] = {"format": values.whole, "known": _entries}
        entries: tuple[KnownEntry, ...] = document.parsed(top, parsers, ("format",)).get(
            "known", ()
        )
        return entries


def _entries(given: object) -> tuple[KnownEntry, ...]:
    if not isinstance(given, list):
        raise BadInput(f"expected [[known]] tables, got {shown(given)}")
    parsers: dict[str, Callable[[object], object]] = {
        "invariant": values.invariant,
        "kind": _words,
        "cause": _words,
        "reason": _words,
        "vllm": values.ranges,
    }
    entries = []
    for number, table in enumerate(given, 1):
        with values.at(f"entry {number}"):
            fields = document.parsed(table, parsers, (*Signature._fields, "reason"))
        signature = Signature(*(fields[name] for name in Signature._fields))
        entries.append(KnownEntry(signature, fields["reason"], fields.get("vllm", ())))
    return tuple(entries)


def _words(value: object) -> str:
    if not (text := values.text(value)):
        raise BadInput("must not be empty")
    return text
