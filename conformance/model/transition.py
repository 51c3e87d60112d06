"""The ledger's account of one transition, and of the end of the drain."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.model.requests import Call, Request
from conformance.observation.events import Failed, FreeCalled, Moved, Output, Released, Work
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.trace.ops import OP_NAMES, Abort, Add, Op, Step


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
    before_answer: Tokens


@dataclass
class Transition:
    """What the latest operation did."""

    op: Op
    before: Snapshot
    is_silent: bool = False  # no probe fired, though the call may have failed
    call: Call | None = None
    legal: bool = True
    failure: Failed | None = None
    decided: bool = False
    ran: bool = False  # the model
    advanced: bool = False
    ids_taken_by: str | None = None
    work: list[Work] = field(default_factory=list)
    ended: list[Request] = field(default_factory=list)
    preempted: list[Request] = field(default_factory=list)
    delivered: list[tuple[str, Request | None]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    moved: list[Moved] = field(default_factory=list)
    untold_ranks: list[tuple[str, int]] = field(default_factory=list)  # of a name that others got
    strays: list[Output] = field(default_factory=list)
    over_released: list[tuple[Released, int]] = field(default_factory=list)
    repeated_frees: list[FreeCalled] = field(default_factory=list)

    @property
    def sort(self) -> str:
        if isinstance(self.op, Abort) and self.op.mid_step:
            return "abort in step"
        if not isinstance(self.op, Step):
            return OP_NAMES[type(self.op)]
        if not self.ran:
            return "idle step"
        return "step" if self.decided else "multi-step"


class Drained(NamedTuple):
    """What is left once everything has ended and one fresh request has passed through."""

    snapshot: Snapshot
    fresh: Call
    tables: Mapping[str, tuple[str, ...]]
    alone: Mapping[Call, Output]  # for some calls, the output of the same request run by itself
