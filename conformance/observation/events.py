"""What happens in an engine, as frozen data.

A `name` is the engine's own ID for a request, which may differ from the client's.
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

from conformance.observation.calls import EngineCall
from conformance.observation.clients import Clients, Conversed, Dropped, Load, Sent
from conformance.observation.ranks import RanksSeen
from conformance.observation.snapshot import Snapshot, Units
from conformance.observation.tokens import Tokens


class Called(NamedTuple):
    """A client adds, aborts, asks for a step and so on. What that leads to comes after it."""

    op: EngineCall
    tokens: Tokens = ()  # of the prompt, or of a session's next input


class Admitted(NamedTuple):
    """The scheduler was given a request. An add with n above 1 may make several."""

    name: str
    image_keys: tuple[str, ...] = ()  # what vLLM knows each of its images by
    arrival: float = 0.0  # the time that the front end gave it, which may be long before


class Ended(NamedTuple):
    """The scheduler marked a request as ended."""

    name: str
    reason: str  # length, stop, abort, or ignored: dropped because it can never fit


class Preempted(NamedTuple):
    name: str


class Deciding(NamedTuple):
    """The scheduler starts on a decision."""


class Clearing(NamedTuple):
    """The scheduler starts on a reset of the prefix cache."""


class Cleared(NamedTuple):
    """That reset has returned."""

    has_succeeded: bool = True


class EncoderCleared(NamedTuple):
    """The workers were told to drop every image's output."""


class Excused(NamedTuple):
    """The engine waits for something that it does not control, so its idle steps are no stall."""


class IdsTaken(NamedTuple):
    """Finished IDs were taken out of the scheduler's pending table."""

    by: str


class Work(NamedTuple):
    """What the worker was told to compute for one sequence."""

    name: str
    start: int
    length: int
    # New blocks for each cache group; the whole table where `tokens` is given.
    blocks: tuple[Units, ...] = ()
    # Every token so far, where the worker is sent the sequence afresh.
    tokens: Tokens | None = None
    drafts: int = 0
    sequence: int = 0


class Checkpoint(NamedTuple):
    """The worker is to save a Mamba state from inside a prefill, in a block outside its table."""

    name: str
    group: int
    offset: int  # from the start of that work
    block: int


class Executed(NamedTuple):
    """The worker's model runner received a batch, which may be empty."""

    finished: tuple[str, ...]
    work: tuple[Work, ...]
    zeroed: Units = ()
    copies: tuple[tuple[int, int], ...] = ()
    # With several workers: what each was told had finished. `finished` is all of that together.
    told_to_ranks: tuple[tuple[str, ...], ...] = ()
    # The worker first drops these images' outputs, by vLLM's keys, and then encodes the others.
    dropped_images: tuple[str, ...] = ()
    encoded: tuple[tuple[str, int], ...] = ()  # a request, and which of its images
    checkpoints: tuple[Checkpoint, ...] = ()
    skips_drafts: bool = False  # the drafter is not to run


class Sampled(NamedTuple):
    """The oldest outstanding execution returned these tokens."""

    tokens: Mapping[str, Tokens]


class Acquired(NamedTuple):
    pool: str
    units: Units
    are_new: bool = False  # so whatever was cached in them is evicted


class Evicted(NamedTuple):
    """Blocks were taken out of the prefix cache."""

    units: Units
    are_reused: bool = False  # for a request, which has had its own look in the cache by then


class Released(NamedTuple):
    pool: str
    units: Units
    by: str


class Published(NamedTuple):
    """A request's blocks entered the prefix cache."""

    name: str
    units: Units
    by: str
    group: int = -1
    ends: tuple[tuple[int, int], ...] = ()  # each whole block that it kept, and its prefix's length
    parts: tuple[tuple[int, int], ...] = ()  # the same, for a prefix that ends inside a block


class FreeCalled(NamedTuple):
    """The scheduler asked its cache manager to free a sequence that has ended."""

    name: str
    sequence: int
    held_blocks: bool
    by: str


class Loading(NamedTuple):
    """A request was given blocks, and waits for an offloaded prefix to be loaded into them."""

    name: str


class Loaded(NamedTuple):
    """The scheduler was told that such a load is over."""

    name: str
    has_failed: bool = False


class LookedUp(NamedTuple):
    """A connector said how many more of a request's tokens it has. None if it does not yet know."""

    name: str
    room: int  # the tokens that the request lacks
    tokens: int | None
    is_async: bool


class Filling(NamedTuple):
    """A connector was given blocks, to load these tokens into from `start` on."""

    name: str
    tokens: Tokens
    start: int
    blocks: tuple[Units, ...]  # the whole table of each cache group
    is_async: bool


class HandedOver(NamedTuple):
    """A connector was told of an ending."""

    name: str
    keeps: bool  # these blocks, until it reports a send
    blocks: Units


class Announced(NamedTuple):
    """A connector told its worker that these requests' transfers are over."""

    names: tuple[str, ...]


class Reported(NamedTuple):
    """What reached the scheduler of that, from all workers."""

    loaded: tuple[str, ...]
    sent: tuple[str, ...]
    failed: tuple[str, ...]
    bad_blocks: Units
    holding_bad_blocks: tuple[str, ...]


class Shortened(NamedTuple):
    """A connector cut a new request's prompt, to leave its end to another engine."""

    name: str
    length: int


class CopyBegun(NamedTuple):
    """From the prefill engine's blocks to the decode engine's."""

    id: str


class CopyEnded(NamedTuple):
    id: str
    pairs: tuple[tuple[int, int], ...]  # source and target
    has_failed: bool


class Moment(IntEnum):
    """When, in the latest execution."""

    FIRST = 0
    AFTER_ZEROING = 1  # and after its block copies
    AFTER_STATE_COPY = 2  # Mamba states have been copied into the blocks that they move to
    AFTER_MODEL = 3


class Moved(NamedTuple):
    """The worker stored blocks in host memory, or loaded them from there."""

    stores: bool
    pairs: tuple[tuple[int, int], ...]  # a block, and its place on the host
    moment: Moment
    age: int  # executions since the one that it was ordered with
    has_failed: bool = False


class Output(NamedTuple):
    """What the client was given for one child of a request."""

    id: str
    child: int
    tokens: Tokens  # all so far
    reason: str | None
    finished: bool  # of the whole request
    # For each token, the logprobs of the likeliest ones. Given once `reason` is.
    logprobs: tuple[Mapping[int, float], ...] = ()
    prompt: Tokens | None = None  # as the output echoes it. Given once `reason` is
    vectors: tuple[tuple[float, ...], ...] = ()  # of a pooling request: how each one begins
    cached: int | None = (
        None  # the tokens of its prompt that it says were hit. Given once `reason` is
    )
    # Given once `reason` is, if they were asked for: the sum of its tokens' logprobs, and for each
    # place in its prompt the token that was scored there and its logprob.
    total_logprob: float | None = None
    prompt_logprobs: tuple[tuple[int, float] | None, ...] | None = None
    scored_rows: int = 0  # the places of its prompt at which chosen tokens were scored


class Received(NamedTuple):
    """All that a session's client, which began to read late, has read by now."""

    id: str
    answers: int
    tokens: Tokens


class Failed(NamedTuple):
    """The operation did not return."""

    how: Literal["exception", "hang", "exit", "memory"]
    error: str  # the exception's type, or the exit status
    where: str  # the innermost vLLM function
    message: str
    stack: str
    rank: int | None = None  # of the worker, where there are several
    is_deliberate: bool = False  # vLLM raised it on purpose, and gave a reason


class Lookups(NamedTuple):
    requests: int = 0
    tokens: int = 0
    hits: int = 0


class Counted(NamedTuple):
    """The scheduler's statistics: its gauges now, and its counts since the last of these."""

    running: int
    waiting: int
    usage: float
    fetching: int  # requests at any stage of a load from another engine
    preemptions: int | None  # None where the release counts them elsewhere
    new: Lookups  # in the prefix cache
    resumed: Lookups
    remote: Lookups  # by a connector
    drafts: int
    accepted: int


class FinishedStats(NamedTuple):
    id: str
    reason: str
    prompt: int
    generated: int
    preemptions: int
    least_seconds: float  # of its waiting, prefill and decode


class Logged(NamedTuple):
    """What the front end gave its loggers, of one batch of outputs."""

    generated: int
    prompt: int
    prompt_by_source: int  # the sum of the parts into which it splits that
    finished: tuple[FinishedStats, ...]


class Metrics(NamedTuple):
    """Prometheus's counters and gauges, each summed over its labels."""

    values: Mapping[str, float]


class CacheEvent(NamedTuple):
    kind: Literal["stored", "removed", "cleared"]
    medium: str | None = None  # None for the device
    group: int | None = None
    keys: tuple[object, ...] = ()
    parent: object = None
    tokens: Tokens = ()
    block_size: int = 0


class Broadcast(NamedTuple):
    """A step's cache events, and the group and key of each entry that the prefix cache then had."""

    events: tuple[CacheEvent, ...]
    cached: frozenset[tuple[int, object]] | None  # None for a pool that is too large to read


class Shown(NamedTuple):
    """One of vLLM's own objects as plain data. Only a comparison of two builds reads it."""

    what: str
    value: object


class ConnectorRaised(NamedTuple):
    connector: str
    method: str
    failure: Failed


Event = (
    Called
    | Admitted
    | Ended
    | Preempted
    | Deciding
    | Clearing
    | Cleared
    | EncoderCleared
    | Excused
    | IdsTaken
    | Executed
    | Sampled
    | Acquired
    | Evicted
    | Released
    | Published
    | FreeCalled
    | Loading
    | Loaded
    | LookedUp
    | Filling
    | HandedOver
    | Announced
    | Reported
    | ConnectorRaised
    | Shortened
    | CopyBegun
    | CopyEnded
    | Moved
    | Output
    | Received
    | Clients
    | Sent
    | Dropped
    | Conversed
    | Load
    | Counted
    | Logged
    | Metrics
    | Broadcast
    | Shown
    | Failed
)


def is_silent(events: Iterable[Event]) -> bool:
    """Whether nothing happened to a request or a pool. A refusal too is counted and shown."""
    silent = (Called, Failed, Counted, Logged, Shown, Clients, Sent, Conversed, Load)
    return all(type(each) in silent for each in events)


class Observation(NamedTuple):
    events: tuple[Event, ...]
    snapshot: Snapshot | None  # None after a failure that may have left the engine half-way
    # A server may call the engine several times in one transition. These came before the last.
    earlier: tuple["Observation", ...] = ()
    rank: int = 0  # the data-parallel one that it is of
    ranks: RanksSeen | None = None
