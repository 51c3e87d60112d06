"""Violations, findings and signatures, and which of them are known, as data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from conformance.trace.model import Expect, Trace
from conformance.trace.ops import Op


class Signature(NamedTuple):
    invariant: str
    kind: str
    cause: str

    def matches(self, expect: Expect) -> bool:
        wanted = (expect.invariant, expect.kind, expect.cause)
        return all(want in (None, have) for want, have in zip(wanted, self, strict=True))


@dataclass(frozen=True)
class Violation:
    signature: Signature
    message: str
    requests: tuple[str, ...] = ()
    severity: Literal["error", "warning"] = "error"
    detail: str = ""


class Row(NamedTuple):
    """One transition of a timeline, and the state after it."""

    op: Op
    sort: str
    in_drain: bool
    live: tuple[str, ...]
    pending: tuple[str, ...]
    delivered: tuple[str, ...]
    slot_holders: tuple[str, ...]
    pools: tuple[tuple[str, int, int], ...]  # name, held, capacity


@dataclass
class Finding:
    """One signature, with the shortest trace known to show it."""

    violation: Violation
    trace: Trace
    transition: int  # where in the timeline it first shows, from 0
    needs_drain: bool = False
    count: int = 1
    follows: Signature | None = None  # an earlier error about the same requests
    known_as: str | None = None
    first_seen_s: float = 0.0
    timeline: tuple[Row, ...] = ()
    path: Path | None = None
    confirmation: str | None = None  # what became of a `sim` finding on `cpu`

    @property
    def signature(self) -> Signature:
        return self.violation.signature

    def fails(self, strict: bool) -> bool:
        return strict or self.violation.severity == "error"


@dataclass
class Result:
    """What a search or a replay ran on, reached and found."""

    vllm: str
    backend: str
    model: str
    findings: list[Finding] = field(default_factory=list)
    transitions: int = 0
    seconds: float = 0.0
    reached: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # invariant: why it was not checked
    notes: list[str] = field(default_factory=list)


class Aftermath(NamedTuple):
    """What a user would suffer if a leaking trace were repeated."""

    pool: str
    capacity: int
    held: tuple[int, ...]  # after each round
    ending: str | None  # None if time ran out first


@dataclass
class Replay:
    trace: Trace
    result: Result
    timeline: tuple[Row, ...]
    altered: Mapping[str, str]  # the trace's settings that the engine lacks or changed
    aftermath: Aftermath | None = None
    path: Path | None = None
    disagreement: str | None = None  # with the same trace on the sync front

    @property
    def reproduces(self) -> bool:
        """Whether the expected signature appeared. It has no part in what counts as a finding."""
        expect = self.trace.expect
        return bool(expect and any(f.signature.matches(expect) for f in self.result.findings))


def in_range(version: str, ranges: Iterable[str]) -> bool:
    try:
        release = Version(version)
    except InvalidVersion:
        return False
    return any(SpecifierSet(spelled).contains(release, prereleases=True) for spelled in ranges)


def known_signatures(fixtures: Mapping[str, Trace], version: str) -> dict[Signature, str]:
    """The signature and name of each fixture whose range holds this release."""
    known: dict[Signature, str] = {}
    for name, trace in fixtures.items():
        match trace.expect:
            case Expect(str(invariant), str(kind), str(cause), ranges) if in_range(version, ranges):
                known.setdefault(Signature(invariant, kind, cause), name)
    return known
