"""What a finding may be known as: a shipped fixture's bug, or an entry of the user's own file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from conformance.check.violations import Signature
from conformance.errors import BadInput, shown
from conformance.findings.results import KnownEntry, Result
from conformance.trace import document, values
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Expect
from conformance.versions import in_range, may_be_in_range

FORMAT = 1


@dataclass(frozen=True)
class Known:
    version: str = ""
    # The user's reasons, which go by signature alone.
    accepted: Mapping[Signature, str] = field(default_factory=dict)
    # The fixtures with each signature. Whether a finding is one of these takes `triage`.
    candidates: Mapping[Signature, tuple[str, ...]] = field(default_factory=dict)


def known_for(
    version: str, entries: Iterable[KnownEntry] = (), uses_fixtures: bool = True
) -> Known:
    candidates: dict[Signature, tuple[str, ...]] = {}
    for name, trace in shipped_fixtures().items() if uses_fixtures else ():
        match trace.expect:
            case Expect(str(invariant), str(kind), str(cause), ranges, other_causes=others):
                for each in (cause, *others) if may_be_in_range(version, ranges) else ():
                    signature = Signature(invariant, kind, each)
                    candidates[signature] = (*candidates.get(signature, ()), name)
    accepted = {entry.signature: entry.reason for entry in _for_release(version, entries)}
    return Known(version, accepted, candidates)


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
