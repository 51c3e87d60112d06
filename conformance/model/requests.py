"""The ledger's records of requests, as the client and as the engine know them."""

from dataclasses import dataclass, field
from enum import StrEnum

from conformance.observation.events import Output
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Add


class Phase(StrEnum):
    WAITING = "waiting"
    PREFILL = "mid-prefill"
    DECODE = "decoding"
    PREEMPTED = "preempted"
    AWAITING = "awaiting input"
    ENDED = "ended"


@dataclass(eq=False)
class Call:
    """One use of a client's ID."""

    add: Add
    label: str
    prompt: Tokens
    requests: list["Request"] = field(default_factory=list)
    outputs: dict[int, Output] = field(default_factory=dict)  # the latest of each child
    aborted: bool = False
    reads: bool = True
    has_lagged: bool = False  # outputs have waited for it, or on their way to it
    endings: int = 0  # outputs that said the request had finished
    # A resumable request answers each input in turn. Any other has just the one.
    inputs: list[int] = field(default_factory=list)
    asked: list[Add] = field(default_factory=list)  # each input's limits
    appended: Tokens = ()
    answered: int = 0
    answered_tokens: int = 0
    # What a session goes on from: not an answer's last token, nor an input that did not fit.
    kept: Tokens = ()

    @property
    def is_open(self) -> bool:
        """The client still expects output, so it may not use the ID again."""
        return not self.aborted and not self.endings

    @property
    def is_runnable(self) -> bool:
        return any(request.is_runnable for request in self.requests)

    @property
    def context(self) -> int:
        """How many tokens come before the answer now due."""
        return len(self.kept) + sum(self.inputs[self.answered : self.answered + 1])

    @property
    def before_answer(self) -> Tokens:
        if not self.answered:
            return self.prompt
        start = sum(self.inputs[1 : self.answered])
        return self.kept + self.appended[start : start + self.context - len(self.kept)]

    @property
    def now_asked(self) -> Add:
        return self.asked[min(self.answered, len(self.asked) - 1)]

    def close_answer(self, tokens_so_far: Tokens) -> None:
        if answer := tokens_so_far[self.answered_tokens :]:
            self.kept = self.before_answer + answer[:-1]
        self.answered += 1
        self.answered_tokens = len(tokens_so_far)


@dataclass(eq=False)
class Request:
    """What the scheduler knows as one request: a call, or one child of it."""

    name: str
    label: str
    call: Call
    admitted_after: int  # decisions begun before it was added
    phase: Phase = Phase.WAITING
    on_worker: bool = False  # the worker has ever seen it
    is_loading: bool = False  # an offloaded prefix is on its way into its blocks
    has_load: bool = False  # on its way or there, and it has not run since
    preemptions: int = 0
    reached: int = 0  # the furthest token computed since it was last admitted
    furthest: int = 0  # and ever
    sampled: list[int] = field(default_factory=list)  # by the worker, and in no output yet
    ended_by: str = ""
    ended_while: Phase | None = None
    ended_after: int = 0  # decisions begun before the scheduler learned of the ending
    was_pending: bool = False
    deliveries: int = 0

    @property
    def is_running(self) -> bool:
        return self.phase is Phase.PREFILL or self.phase is Phase.DECODE

    @property
    def is_runnable(self) -> bool:
        return self.phase is not Phase.ENDED and self.phase is not Phase.AWAITING

    def take_sampled(self, tokens: Tokens) -> bool:
        """Whether all were sampled. The scheduler drops some, past an ending or a forced reset."""
        rest = iter(self.sampled)
        found = all(token in rest for token in tokens)
        self.sampled = list(rest)
        return found
