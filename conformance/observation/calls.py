"""The calls that an engine gets. Each makes one transition."""

from dataclasses import dataclass

from conformance.observation.facts import RequestFacts

PAUSE_MODES = KEEP, WAIT, ABORT_ALL = "keep", "wait", "abort"
HOLDS = SEND, RENDER, TOKENIZER = "send", "render", "tokenizer"
LINKS = TO_COORDINATOR, FROM_COORDINATOR, TO_FRONT, FROM_FRONT, FROM_OPERATOR = (
    "to coordinator",
    "from coordinator",
    "to front",
    "from front",
    "from operator",
)
MEMORIES = "weights", "kv_cache"  # what a sleeping engine has given up


@dataclass(slots=True)
class AddRequest:
    facts: RequestFacts


@dataclass(slots=True)
class AbortRequests:
    ids: tuple[str, ...]
    hang_up: bool = False
    mid_step: bool = False


@dataclass(frozen=True)
class Step:
    times: int = 1
    hold: bool = False
    rank: int | None = None  # of data parallelism. None for all


@dataclass(frozen=True)
class Read:
    id: str


@dataclass(frozen=True)
class Release:
    """What its request was held at goes on."""

    id: str


@dataclass(frozen=True)
class Serve:
    """Only the front end is called: no request reaches the engine."""


@dataclass(frozen=True)
class ShutDown:
    pass


@dataclass(frozen=True)
class Append:
    id: str
    prompt: int
    max_tokens: int | None = None


@dataclass(frozen=True)
class EndInput:
    id: str


@dataclass(frozen=True)
class Compile:
    id: str
    fails: bool = False


@dataclass(frozen=True)
class Transfer:
    """Its load or its send ends."""

    id: str
    rank: int | None = None
    fails: bool = False


@dataclass(frozen=True)
class FailCopy:
    """Offloading's next store fails, or its next load that is not synchronous."""

    loads: bool = False
    lasting: bool = False  # and so does every one after it


@dataclass(frozen=True)
class DelayMessages:
    pass


@dataclass(frozen=True)
class DeliverMessages:
    lost: bool = False


@dataclass(frozen=True)
class Deliver:
    """The oldest message on one link of a data-parallel rank arrives."""

    link: str
    rank: int = 0


@dataclass(frozen=True)
class Wait:
    seconds: int


@dataclass(frozen=True)
class LoadAdapter:
    """With a name or weights, it takes the place of what had that ID."""

    adapter: int
    name: str = ""
    weights: int = 0  # those of the adapter with this number

    @property
    def identity(self) -> tuple[str, int]:
        return self.name or f"adapter-{self.adapter}", self.weights or self.adapter


@dataclass(frozen=True)
class RemoveAdapter:
    adapter: int


@dataclass(frozen=True)
class ResetPrefixCache:
    force: bool = False
    offloaded: bool = False


@dataclass(frozen=True)
class Pause:
    mode: str = KEEP
    clear_cache: bool = False
    sleep: bool = False
    level: int = 1  # of a sleep
    generation: bool = False  # by `AsyncLLM.pause_generation`

    @property
    def discards(self) -> bool:
        return self.sleep and self.level > 0

    @property
    def clears(self) -> bool:
        """Once it has paused, the core makes a forced reset and empties the encoder's cache."""
        return self.discards if self.sleep else self.clear_cache


@dataclass(frozen=True)
class Resume:
    only: str = ""  # this one of `MEMORIES` wakes


@dataclass(slots=True)
class MethodCalled:
    """Another of the engine's public methods, which leaves every request as it is."""

    method: str
    may_refuse: bool = False
    discards: str = ""  # one of `MEMORIES`


EngineCall = (
    AddRequest
    | AbortRequests
    | Step
    | Read
    | Release
    | Serve
    | ShutDown
    | Append
    | EndInput
    | Compile
    | Transfer
    | FailCopy
    | DelayMessages
    | DeliverMessages
    | Deliver
    | Wait
    | LoadAdapter
    | RemoveAdapter
    | ResetPrefixCache
    | Pause
    | Resume
    | MethodCalled
)
STEP = Step()

# As traces and causes spell them.
CALL_NAMES: dict[type, str] = {
    AddRequest: "add",
    AbortRequests: "abort",
    Step: "step",
    Read: "read",
    Release: "release",
    Serve: "serve",
    ShutDown: "shut_down",
    Append: "append",
    EndInput: "end_input",
    Compile: "compile",
    Transfer: "transfer",
    FailCopy: "fail_copy",
    DelayMessages: "delay_messages",
    DeliverMessages: "deliver_messages",
    Deliver: "deliver",
    Wait: "wait",
    LoadAdapter: "load_adapter",
    RemoveAdapter: "remove_adapter",
    ResetPrefixCache: "reset_prefix_cache",
    Pause: "pause",
    Resume: "resume",
    MethodCalled: "call",
}
