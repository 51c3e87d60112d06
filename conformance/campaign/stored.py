"""A run as the plain data in a campaign's folder. Every later release must read it."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conformance.findings.impact import Impact
from conformance.findings.results import Finding, KnownEntry, Outcome, Result
from conformance.findings.timeline import Lane, Row
from conformance.findings.violations import Signature, Violation
from conformance.trace.model import Trace
from conformance.trace.ops import OP_NAMES, OPS, Op, Prefix

Plain = dict[str, Any]

_OF_OUTCOME = ("seed", "started", "strict", "workers", "problem")
_OF_RESULT = ("vllm", "backend", "model", "transitions", "seconds", "reached", "skipped", "notes")
_OF_FINDING = ("needs_drain", "count", "known_as", "first_seen_s", "confirmation", "since")
# The first folders lack these.
_LATER_OF_RESULT = ("refused", "triage_seconds", "baseline", "fixed")
_LATER_OF_FINDING = ("evidence", "checked", "status", "is_ours")
_OF_VIOLATION = ("message", "severity", "detail")
_OF_TRACE = ("engine", "model", "front")
_NAMES_IN_ROW = ("live", "pending", "delivered", "slot_holders")


def _take(owner: object, names: tuple[str, ...]) -> Plain:
    return {name: getattr(owner, name) for name in names}


def _give(plain: Plain, names: tuple[str, ...]) -> Plain:
    return {name: plain[name] for name in names}


def _give_if_there(plain: Plain, names: tuple[str, ...]) -> Plain:
    return {name: plain[name] for name in names if name in plain}


def plain_outcome(outcome: Outcome) -> Plain:
    return {
        **_take(outcome, _OF_OUTCOME),
        **_take(outcome.result, _OF_RESULT + _LATER_OF_RESULT),
        "replay_flags": outcome.replay_flags,
        "quiet_entries": [
            {**entry.signature._asdict(), "reason": entry.reason, "vllm": entry.vllm}
            for entry in outcome.quiet_entries
        ],
        "findings": list(map(_plain_finding, outcome.result.findings)),
        "gone": list(map(_plain_finding, outcome.gone)),
    }


def outcome_from(plain: Plain, folder: Path) -> Outcome:
    findings = [_finding_from(each, folder) for each in plain["findings"]]
    later = _give_if_there(plain, _LATER_OF_RESULT)
    return Outcome(
        Result(findings=findings, **_give(plain, _OF_RESULT), **later),
        replay_flags=tuple(plain["replay_flags"]),
        quiet_entries=[
            KnownEntry(signature_from(each), each["reason"], tuple(each["vllm"]))
            for each in plain["quiet_entries"]
        ],
        gone=[_finding_from(each, folder) for each in plain["gone"]],
        **_give(plain, _OF_OUTCOME),
    )


def signature_from(plain: Plain) -> Signature:
    return Signature(**_give(plain, Signature._fields))


def _plain_finding(finding: Finding) -> Plain:
    return {
        **finding.signature._asdict(),
        **_take(finding.violation, _OF_VIOLATION),
        **_take(finding, _OF_FINDING + _LATER_OF_FINDING),
        "needs": finding.needs,
        "impact": finding.impact and finding.impact._asdict(),
        **_take(finding.trace, _OF_TRACE),
        "requests": finding.violation.requests,
        "file": finding.path.name if finding.path else None,
        "ops": list(map(_plain_op, finding.trace.ops)),
        "timeline": _packed(finding.timeline),
    }


def _packed(rows: Sequence[Row]) -> str:
    """Each row repeats most of the one before, and hundreds of requests make megabytes of that."""
    plain = [{**row._asdict(), "op": _plain_op(row.op)} for row in rows]
    return b64encode(zlib.compress(json.dumps(plain).encode())).decode()


def _unpacked(packed: str) -> tuple[Row, ...]:
    return tuple(map(_row_from, json.loads(zlib.decompress(b64decode(packed)))))


def _finding_from(plain: Plain, folder: Path) -> Finding:
    requests = tuple(plain["requests"])
    return Finding(
        Violation(signature_from(plain), requests=requests, **_give(plain, _OF_VIOLATION)),
        Trace(tuple(map(_op_from, plain["ops"])), **_give(plain, _OF_TRACE)),
        timeline=_unpacked(plain["timeline"]),
        path=folder / Path(plain["file"]).name if plain["file"] else None,
        needs=None if plain.get("needs") is None else tuple(plain["needs"]),
        impact=Impact(**plain["impact"]) if plain.get("impact") else None,
        **_give(plain, _OF_FINDING),
        **_give_if_there(plain, _LATER_OF_FINDING),
    )


def _row_from(plain: Plain) -> Row:
    names: Plain = {name: tuple(plain[name]) for name in _NAMES_IN_ROW}
    return Row(
        _op_from(plain["op"]),
        plain["sort"],
        plain["in_drain"],
        pools=tuple(map(tuple, plain["pools"])),
        lanes=tuple(Lane(label, phase, n, tuple(held)) for label, phase, n, held in plain["lanes"]),
        **names,
    )


def _plain_op(op: Op) -> Plain:
    return {"op": OP_NAMES[type(op)], **asdict(op)}


def _op_from(plain: Plain) -> Op:
    fields = {name: value for name, value in plain.items() if name != "op"}
    if fields.get("prefix"):
        fields["prefix"] = Prefix(**fields["prefix"])
    return OPS[plain["op"]](**fields)
