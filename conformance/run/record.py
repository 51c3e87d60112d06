"""What a run has done and found, put together from the entries that it logs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from conformance.check.violations import Signature, Violation
from conformance.findings.timeline import Row
from conformance.trace.ops import OP_NAMES, OPS, STEP, Op, Step


class Attempt(NamedTuple):
    """A transition begins. It has what a finding needs, should the process not survive it."""

    op: Op
    circumstance: str = ""
    culprits: tuple[str, ...] = ()


class Found(NamedTuple):
    violations: list[Violation]
    needs_drain: bool = False


class Drained(NamedTuple):
    """The drain came to its end, so its own operations are no part of a trace."""

    operations_before: int


# Most entries are steps, so those are numbers: an operation that has just begun, one more
# transition of an operation, and an operation that is one step.
AS_APPLIED, ONE_MORE_STEP, ONE_STEP = range(3)
Applied = tuple[Any, ...]
Entry = Applied | Attempt | Found | Drained | Row | int


def applied(op: Op) -> Applied:
    """An operation begins. A plain tuple pickles several times as fast as the operation would."""
    return OP_NAMES[type(op)], *map(op.__getattribute__, op.__match_args__)


def attempted(op: Op) -> Applied:
    """`Attempt(op)`, as quickly."""
    return None, *applied(op)


@dataclass
class Sighting:
    """Where in a run a signature first showed, and how often it did."""

    violation: Violation
    transition: int = -1  # -1 where it was in none of this run's
    ops: tuple[Op, ...] = ()  # those up to then, the drain's own included
    needs_drain: bool = False  # it shows only in the checks that end the drain
    follows: Signature | None = None
    count: int = 1
    is_after_error: bool = False  # each time, one of its requests had already met another


class Record:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.sightings: dict[Signature, Sighting] = {}
        self.rows: list[Row] = []
        self.transitions = self.steps = 0
        self.attempt: Attempt | None = None  # the latest
        self._first_error_about: dict[str, Signature] = {}

    def take(self, entry: Entry) -> None:
        if isinstance(entry, int):
            if entry == ONE_STEP:
                self.ops.append(STEP)
            self._attempted(Attempt(self.ops[-1]) if entry == AS_APPLIED else _STEPPING)
        elif isinstance(entry, Attempt):
            self._attempted(entry)
        elif isinstance(entry, Row):
            self.rows.append(entry)
        elif isinstance(entry, Found):
            self.note(*entry)
        elif isinstance(entry, Drained):
            del self.ops[entry.operations_before :]
        elif entry[0] is None:
            self._attempted(Attempt(OPS[entry[1]](*entry[2:])))
        else:
            self.ops.append(OPS[entry[0]](*entry[1:]))

    def _attempted(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.transitions += 1
        self.steps += type(attempt.op) is Step

    def note(self, violations: Iterable[Violation], needs_drain: bool = False) -> None:
        for violation in violations:
            signature, about = violation.signature, violation.requests
            earlier = [self._first_error_about.get(label, signature) for label in about]
            follows = earlier[0] if about and signature not in earlier else None
            is_after_error = any(first != signature for first in earlier)
            for label in about if violation.severity == "error" else ():
                self._first_error_about.setdefault(label, signature)
            if sighting := self.sightings.get(signature):
                sighting.count += 1
                sighting.follows = follows and sighting.follows
                sighting.is_after_error &= is_after_error
            else:
                self.sightings[signature] = Sighting(
                    violation,
                    self.transitions - 1,
                    tuple(self.ops),
                    needs_drain,
                    follows,
                    is_after_error=is_after_error,
                )


_STEPPING = Attempt(STEP)
