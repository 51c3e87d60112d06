"""The ledger's account of one transition, and of the end of the drain."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from conformance.check.block_contents import Clash
from conformance.check.encoder import Encoding
from conformance.check.limits import Excess
from conformance.check.prefix_cache.eviction import EarlyEviction, LostHit
from conformance.check.requests import Call, Request
from conformance.check.scheduling_order import OutOfTurn
from conformance.check.shadow_memory import BadRead
from conformance.check.transfers.base import Completion
from conformance.observation.calls import (
    CALL_NAMES,
    AbortRequests,
    EngineCall,
    ResetPrefixCache,
    Step,
)
from conformance.observation.clients import Conversed, Sent
from conformance.observation.events import (
    Counted,
    Event,
    Failed,
    FreeCalled,
    Logged,
    Metrics,
    Moved,
    Output,
    Received,
    Released,
    Work,
)
from conformance.observation.facts import RequestFacts
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens


def sort_of(op: EngineCall) -> str:
    return "abort in step" if type(op) is AbortRequests and op.mid_step else CALL_NAMES[type(op)]


class Answer(NamedTuple):
    """An output, and where its call stood when it came."""

    call: Call
    output: Output
    was_open: bool
    earlier: Tokens  # what the same child had been given before
    asked: RequestFacts
    context: int
    answered_tokens: int
    was_sampled: bool  # its new tokens are among those that the worker sampled for the child
    made_up: Sequence[int]  # on `sim`, what its new tokens should be, but for a stop token
    is_to_last_input: bool  # of those given so far
    answered: int  # inputs, before it


class Gauges(NamedTuple):
    """The scheduler's, and what the ledger had at that moment."""

    counted: Counted
    live: int
    running: int | None  # None where it cannot tell
    held: int  # blocks


class Transition:
    """What the latest operation did. What is rare has its default on the class, which is cheap."""

    call: Call | None = None  # that was added, or given input
    aborted: tuple[Call, ...] = ()
    legal = True
    may_be_refused = False  # though it is legal, if vLLM gives a reason
    is_silent = False  # no probe fired, though the call may have failed
    failure: Failed | None = None
    is_resetting = False  # the prefix cache, and that has not returned
    has_cleared = False  # the caches, for a pause
    is_excused = False  # from making progress
    decided = False
    is_answered = False  # the scheduler has had an output since it last decided
    samplings = 0  # outputs that the scheduler has had; a rank takes several for a deferred step
    executed = False  # the worker received a batch, which may be empty
    ran = False  # the model
    advanced = False
    accepted_drafts = 0
    acquired = 0  # units of any pool
    freed = 0  # blocks that were given back, less those that were taken for new content
    loads_begun = 0  # by its latest decision
    changed_rights = False  # what some request may hold, or must, is not as before
    ids_taken_by: str | None = None
    # Ended requests that may have been delivered or lost. The others are as they were.
    in_question: Sequence[Request] = ()
    dismissed: Sequence[Request] = ()  # live when a pause aborted everything
    encoding: Encoding | None = None
    bad_reads: tuple[BadRead, ...] = ()
    clashes: tuple[Clash, ...] = ()
    lost_hits: tuple[LostHit, ...] = ()
    short_repeats: tuple[LostHit, ...] = ()
    short_reloads: tuple[LostHit, ...] = ()
    early_evictions: tuple[EarlyEviction, ...] = ()
    unzeroed: tuple[tuple[str, int], ...] = ()  # a request, and a block
    preempted: tuple[Request, ...] = ()
    moved: tuple[Moved, ...] = ()
    was_transferring = False
    looked_up: frozenset[Request] = frozenset()
    from_connector: tuple[Event, ...] = ()
    between_engines: tuple[Event, ...] = ()
    ran_on_bad_load: tuple[Request, ...] = ()
    completions: tuple[Completion, ...] = ()
    untold_ranks: tuple[tuple[str, int], ...] = ()  # of a name that others got
    received: tuple[Received, ...] = ()
    sent: Sent | None = None
    conversed: tuple[Conversed, ...] = ()
    load = 0  # the requests that a server at rest says it has
    strays: tuple[Output, ...] = ()
    over_released: tuple[tuple[Released, int], ...] = ()
    repeated_frees: tuple[FreeCalled, ...] = ()
    gauges: tuple[Gauges, ...] = ()
    logged: tuple[Logged, ...] = ()
    metrics: Metrics | None = None
    cache_events = 0
    misrouted: tuple[tuple[str, str], ...] = ()  # by cache events: each kind and cause

    def __init__(self, op: EngineCall, before: Snapshot, tokens: Tokens = ()) -> None:
        self.op, self.before, self.tokens = op, before, tokens
        self.work: list[Work] = []
        self.out_of_turn: list[OutOfTurn] = []
        self.excesses: list[Excess] = []
        self.answers: list[Answer] = []
        self.ended: list[Request] = []
        self.delivered: list[tuple[str, Request | None]] = []

    @property
    def is_refusal(self) -> bool:
        """Whether vLLM had the right to raise what it did."""
        failure = self.failure
        if not (failure and failure.how == "exception" and self.is_silent):
            return False
        return not self.legal or (self.may_be_refused and failure.is_deliberate)

    @property
    def at_fault(self) -> EngineCall:
        """For a failure. The reset that a pause makes is one like any other, whenever it comes."""
        return ResetPrefixCache(force=True) if self.is_resetting else self.op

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


class Over(NamedTuple):
    """Calls that ended a while ago, and the engine's tables that still have any of their IDs."""

    calls: Sequence[Call]
    tables: Mapping[str, tuple[str, ...]]
