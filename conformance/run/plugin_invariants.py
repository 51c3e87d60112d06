"""The invariants that users' plugins have added, and what those are shown."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from conformance.check.violations import Signature, Violation
from conformance.extensions import ADDED
from conformance.findings.timeline import Row


class Request(NamedTuple):
    id: str
    phase: str
    computed: int
    held: dict[str, int]


class Pool(NamedTuple):
    held: int
    capacity: int


class Transition(NamedTuple):
    sort: str
    requests: tuple[Request, ...]
    pools: dict[str, Pool]
    pending: tuple[str, ...]
    delivered: tuple[str, ...]


def check(row: Row) -> Iterator[Violation]:
    """A plugin is loaded in the supervisor, so that is where this runs."""
    pools = {name: Pool(held, capacity) for name, held, capacity in row.pools}
    requests = tuple(
        Request(lane.label, lane.phase, lane.computed, dict(zip(pools, lane.held, strict=True)))
        for lane in row.lanes
    )
    transition = Transition(row.sort, requests, pools, row.pending, row.delivered)
    for name, added in ADDED.invariants.items():
        for kind, message in added(transition) or ():
            # A kind becomes part of a file's name.
            if not re.fullmatch(r"[\w-]{1,60}", kind):
                raise ValueError(f"{name} gave the kind {kind!r}; use letters, digits and hyphens")
            yield Violation(Signature(name, kind, row.sort), message)
