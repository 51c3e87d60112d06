"""The JSON format of a campaign folder's index, which every later release must still read.

A field has a default if it was added after the first release, whose folders lack it.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from conformance.check.violations import Signature, Violation
from conformance.findings.impact import Impact
from conformance.findings.results import Coverage, Finding, KnownEntry, Outcome, Result, Watched
from conformance.findings.timeline import Lane, Row
from conformance.trace.model import Settings, Trace
from conformance.trace.ops import OP_NAMES, OPS, Op

_Plain = dict[str, Any]
_T = TypeVar("_T")
# What reading a damaged index may raise.
DAMAGE = (ValueError, KeyError, TypeError, RecursionError, zlib.error, msgspec.ValidationError)


class _WithSignature(msgspec.Struct):
    invariant: str
    kind: str
    cause: str

    @property
    def signature(self) -> Signature:
        return Signature(self.invariant, self.kind, self.cause)


class Entry(_WithSignature):
    file: str
    ops: int
    since: str
    was_known: bool


class _Known(_WithSignature):
    reason: str
    vllm: tuple[str, ...]


class _Row(msgspec.Struct):
    op: _Plain
    sort: str
    in_drain: bool
    live: tuple[str, ...]
    pending: tuple[str, ...]
    delivered: tuple[str, ...]
    slot_holders: tuple[str, ...]
    pools: tuple[tuple[str, int, int], ...]
    lanes: tuple[Lane, ...]
    unlisted: int = 0


class _Finding(_WithSignature):
    message: str
    severity: Literal["error", "warning"]
    detail: str
    requests: tuple[str, ...]
    needs_drain: bool
    count: int
    known_as: str | None
    first_seen_s: float
    confirmation: str | None
    since: str | None
    engine: Settings
    model: str | None
    front: str
    file: str | None
    ops: list[_Plain]
    timeline: str
    evidence: str | None = None
    checked: int = 0
    status: Literal["introduced", "pre-existing"] | None = None
    is_ours: bool = False
    is_unjudged: bool = False
    needs: tuple[str, ...] | None = None
    impact: _Plain | None = None
    seen: str | None = None
    test: str | None = None
    where: tuple[str, ...] = ()


class _Run(msgspec.Struct):
    seed: int
    started: str
    strict: bool
    workers: int
    problem: str | None
    replay_flags: tuple[str, ...]
    quiet_entries: list[_Known]
    vllm: str
    backend: str
    model: str
    transitions: int
    seconds: float
    reached: dict[str, int]
    skipped: dict[str, str]
    notes: list[str]
    findings: list[_Finding]
    gone: list[_Finding]
    refused: dict[str, int] = {}
    triage_seconds: float = 0.0
    baseline: str | None = None
    fixed: list[str] = []
    coverage: dict[str, Coverage] = {}
    growth: list[tuple[float, int]] = []
    proven: list[str] = []
    unproven: dict[str, str] = {}
    combinations: dict[str, tuple[int, int]] = {}
    watched: Watched | None = None


class _Index(msgspec.Struct):
    format: int
    findings: list[Entry]
    latest: _Run


def dumps(version: int, entries: list[Entry], outcome: Outcome) -> str:
    run = _from_fields(
        _Run,
        vars(outcome) | vars(outcome.result),
        quiet_entries=[_Known(*e.signature, e.reason, e.vllm) for e in outcome.quiet_entries],
        findings=list(map(_stored_finding, outcome.result.findings)),
        gone=list(map(_stored_finding, outcome.gone)),
    )
    # msgspec's own JSON has no way to write a file name that is not UTF-8.
    return json.dumps(msgspec.to_builtins(_Index(version, entries, run), enc_hook=str))


def read(document: object, folder: Path) -> tuple[list[Entry], Outcome]:
    """May raise one of `DAMAGE`."""
    index = msgspec.convert(document, _Index)
    run, fields = index.latest, msgspec.structs.asdict(index.latest)
    return index.findings, _from_fields(
        Outcome,
        fields,
        result=_from_fields(Result, fields, findings=[_finding(f, folder) for f in run.findings]),
        quiet_entries=[KnownEntry(e.signature, e.reason, e.vllm) for e in run.quiet_entries],
        gone=[_finding(each, folder) for each in run.gone],
    )


def _from_fields(kind: type[_T], fields: _Plain, **overrides: object) -> _T:
    """Build `kind` from the fields that it declares, and ignore the others."""
    names = kind.__match_args__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in (fields | overrides).items() if name in names})


def _stored_finding(finding: Finding) -> _Finding:
    return _from_fields(
        _Finding,
        vars(finding) | vars(finding.violation) | vars(finding.trace) | finding.signature._asdict(),
        impact=finding.impact and finding.impact._asdict(),
        file=finding.path and finding.path.name,
        ops=list(map(_plain_op, finding.trace.ops)),
        timeline=_packed(finding.timeline),
    )


def _finding(stored: _Finding, folder: Path) -> Finding:
    fields = msgspec.structs.asdict(stored)
    return _from_fields(
        Finding,
        fields,
        violation=_from_fields(Violation, fields, signature=stored.signature),
        trace=_from_fields(Trace, fields, ops=tuple(map(_op, stored.ops))),
        timeline=_unpacked(stored.timeline),
        path=folder / Path(stored.file).name if stored.file else None,
        impact=msgspec.convert(Impact(**stored.impact), Impact) if stored.impact else None,
    )


def _packed(rows: Sequence[Row]) -> str:
    """Compressed, since rows are nearly alike and hundreds of requests make megabytes of them."""
    plain = [{**row._asdict(), "op": _plain_op(row.op)} for row in rows]
    return b64encode(zlib.compress(json.dumps(plain).encode())).decode()


def _unpacked(packed: str) -> tuple[Row, ...]:
    rows = msgspec.convert(json.loads(zlib.decompress(b64decode(packed))), list[_Row])
    return tuple(_from_fields(Row, msgspec.structs.asdict(row), op=_op(row.op)) for row in rows)


def _plain_op(op: Op) -> _Plain:
    return {"op": OP_NAMES[type(op)], **asdict(op)}


def _op(plain: _Plain) -> Op:
    op: Op = msgspec.convert(plain, OPS[plain["op"]])
    return op
