"""The ledger's account of one transition, and of the end of the drain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.model.memory import Clash
from conformance.model.requests import Call, Request
from conformance.model.shadow import BadRead
from conformance.observation.events import Failed, FreeCalled, Moved, Output, Released, Work
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.trace.ops import OP_NAMES, Abort, Add, Op, Step


def sort_of(op: Op) -> str:
    return "abort in step" if isinstance(op, Abort) and op.mid_step else OP_NAMES[type(op)]


class Answer(NamedTuple):
    """An output, and where its call stood when it came."""

    call: Call
    output: Output
    was_open: bool
    earlier: Tokens  # what the same child had been given before
    asked: Add
    context: int
    answered_tokens: int
    was_sampled: bool  # its new tokens are among those that the worker sampled for the child
    made_up: Sequence[int]  # on `sim`, what its new tokens should be, but for a stop token


@dataclass(slots=True)
class Transition:
    """What the latest operation did."""

    op: Op
    before: Snapshot
    tokens: Tokens = ()
    is_silent: bool = False  # no probe fired, though the call may have failed
    call: Call | None = None
    legal: bool = True
    failure: Failed | None = None
    decided: bool = False
    executed: bool = False  # the worker received a batch, which may be empty
    ran: bool = False  # the model
    advanced: bool = False
    changed_rights: bool = False  # what some request may hold, or must, is not as before
    ids_taken_by: str | None = None
    work: list[Work] = field(default_factory=list)
    ended: list[Request] = field(default_factory=list)
    # Ended requests that may have been delivered or lost. The others are as they were.
    in_question: Sequence[Request] = ()
    preempted: list[Request] = field(default_factory=list)
    delivered: list[tuple[str, Request | None]] = field(default_factory=list)
    bad_reads: Sequence[BadRead] = ()
    clashes: Sequence[Clash] = ()
    answers: list[Answer] = field(default_factory=list)
    moved: list[Moved] = field(default_factory=list)
    untold_ranks: list[tuple[str, int]] = field(default_factory=list)  # of a name that others got
    strays: list[Output] = field(default_factory=list)
    over_released: list[tuple[Released, int]] = field(default_factory=list)
    repeated_frees: list[FreeCalled] = field(default_factory=list)

    @property
    def sort(self) -> str:
        if type(self.op) is not Step:
            return sort_of(self.op)
        if not self.ran:
            return "idle step"
        return "step" if self.decided else "multi-step"


class Drained(NamedTuple):
    """What is left once everything has ended and one fresh request has passed through."""

    snapshot: Snapshot
    fresh: Call
    tables: Mapping[str, tuple[str, ...]]
