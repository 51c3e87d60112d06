"""The calls that an engine gets. Each makes one transition."""

from dataclasses import dataclass

from conformance.observation.facts import RequestFacts

PAUSE_MODES = KEEP, WAIT, ABORT_ALL = "keep", "wait", "abort"


@dataclass(slots=True)
class AddRequest:
    """A client that states its facts is held to those. Otherwise they are its admission's."""

    facts: RequestFacts | None = None


@dataclass(slots=True)
class AbortRequests:
    ids: tuple[str, ...]
    hang_up: bool = False
    mid_step: bool = False


@dataclass(frozen=True)
class Step:
    times: int = 1
    hold: bool = False


@dataclass(frozen=True)
class Read:
    id: str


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


@dataclass(frozen=True)
class DelayMessages:
    pass


@dataclass(frozen=True)
class DeliverMessages:
    lost: bool = False


@dataclass(frozen=True)
class Wait:
    seconds: int


@dataclass(frozen=True)
class LoadAdapter:
    adapter: int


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

    @property
    def clears(self) -> bool:
        """Once it has paused, the core makes a forced reset and empties the encoder's cache."""
        return self.clear_cache or self.sleep


@dataclass(frozen=True)
class Resume:
    pass


EngineCall = (
    AddRequest
    | AbortRequests
    | Step
    | Read
    | Append
    | EndInput
    | Compile
    | Transfer
    | FailCopy
    | DelayMessages
    | DeliverMessages
    | Wait
    | LoadAdapter
    | RemoveAdapter
    | ResetPrefixCache
    | Pause
    | Resume
)
STEP = Step()

# As traces and causes spell them.
CALL_NAMES: dict[type, str] = {
    AddRequest: "add",
    AbortRequests: "abort",
    Step: "step",
    Read: "read",
    Append: "append",
    EndInput: "end_input",
    Compile: "compile",
    Transfer: "transfer",
    FailCopy: "fail_copy",
    DelayMessages: "delay_messages",
    DeliverMessages: "deliver_messages",
    Wait: "wait",
    LoadAdapter: "load_adapter",
    RemoveAdapter: "remove_adapter",
    ResetPrefixCache: "reset_prefix_cache",
    Pause: "pause",
    Resume: "resume",
}
