"""What an engine shows: events and a snapshot, as frozen data.

A `name` is the engine's own ID for a request, which may differ from the client's. These are
named tuples because one set of them crosses a process boundary after every transition.
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum, StrEnum
from typing import Literal, NamedTuple

from conformance.trace.model import Settings

Units = tuple[int, ...]
Tokens = tuple[int, ...]


def made_up_token(seed: int, before: Iterable[int]) -> int:
    """What `sim` samples after these tokens. Stored traces rely on this never changing."""
    return 8 + hash((seed, *before)) % 248


class Admitted(NamedTuple):
    """The scheduler was given a request. An add with n above 1 may make several."""

    name: str


class Ended(NamedTuple):
    """The scheduler marked a request as ended."""

    name: str
    reason: str  # length, stop, abort, or ignored: dropped because it can never fit


class Preempted(NamedTuple):
    name: str


class Deciding(NamedTuple):
    """The scheduler starts on a decision."""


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


class Executed(NamedTuple):
    """The worker's model runner received a batch, which may be empty."""

    finished: tuple[str, ...]
    work: tuple[Work, ...]
    zeroed: Units = ()
    copies: tuple[tuple[int, int], ...] = ()
    # With several workers: what each was told had finished. `finished` is all of that together.
    told_to_ranks: tuple[tuple[str, ...], ...] = ()


class Sampled(NamedTuple):
    """The oldest outstanding execution returned these tokens."""

    tokens: Mapping[str, Tokens]


class Acquired(NamedTuple):
    pool: str
    units: Units


class Released(NamedTuple):
    pool: str
    units: Units
    by: str


class Published(NamedTuple):
    """A request's blocks entered the prefix cache."""

    name: str
    units: Units
    by: str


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


class Failed(NamedTuple):
    """The operation did not return."""

    how: Literal["exception", "hang", "exit", "memory"]
    error: str  # the exception's type, or the exit status
    where: str  # the innermost vLLM function
    message: str
    stack: str
    rank: int | None = None  # of the worker, where there are several


Event = (
    Admitted
    | Ended
    | Preempted
    | Deciding
    | IdsTaken
    | Executed
    | Sampled
    | Acquired
    | Released
    | Published
    | FreeCalled
    | Loading
    | Loaded
    | Moved
    | Output
    | Failed
)


class Pool(NamedTuple):
    """Cache blocks, Mamba slots, worker rows or offloaded chunks."""

    name: str
    table: str  # what vLLM calls the table of holders
    capacity: int
    free: Units | None  # None where vLLM keeps no free list
    holders: tuple[Mapping[str, Units], ...]  # for each cache group
    on_worker: bool = False  # released only when the worker is told
    for_running: bool = True  # each running request needs a unit of it
    keeps_preempted: bool = False
    shared: bool = False  # one unit may have several holders
    reserved: Units = ()
    deferred: Units = ()  # held by a pending copy or a deferred free
    free_count: int | None = None  # vLLM's own counter
    ref_counts: Mapping[int, int] | None = None  # those that are not zero
    rank: int | None = None  # of its worker, where there are several
    for_transfers: bool = False  # held by a request's stores and loads, which may outlast it

    @property
    def title(self) -> str:
        return self.name if self.rank is None else f"{self.name} of rank {self.rank}"

    @property
    def held(self) -> int:
        return len({unit for table in self.holders for units in table.values() for unit in units})


class Snapshot(NamedTuple):
    pools: tuple[Pool, ...]
    pending_finished: tuple[str, ...]
    pending_preempted: tuple[str, ...] = ()
    is_transferring: bool = False  # the scheduler awaits the end of a store or a load

    @property
    def slots(self) -> Pool:
        """The worker's own pool, which comes first."""
        return self.pools[0]


class Observation(NamedTuple):
    events: tuple[Event, ...]
    snapshot: Snapshot | None  # None after a failure that may have left the engine half-way


class Checkpoints(NamedTuple):
    """Where, inside one prefill, a Mamba layer can save its state."""

    grid: int  # a checkpoint is a multiple of this
    start_grid: int  # so must the prefill's start be, and at least this far before it
    stride: int  # and the distance between the two


class Group(NamedTuple):
    """A cache group: layers that share a block table.

    A Mamba state stays in one block, or, so that it can be cached, moves from block to block
    as its sequence grows.
    """

    kind: Literal["attention", "fixed state", "moving state"]
    block_size: int
    checkpoints: Checkpoints | None = None


class Feature(StrEnum):
    """What not every engine can do. Each value completes "this engine lacks ..."."""

    PRIORITY = "request priorities"
    LATE_STOP = "a way to force a stop token after the first position"
    RESUMABLE = "resumable requests"
    CACHE_RESET = "a prefix cache to reset"
    PAUSE = "pausing"
    STREAMS = "streams, which only V1's async front has"
    LOGPROBS = "a model that computes logprobs"
    STEADY_LOGPROBS = "steady logprobs: rounding picks among its experts, unless dtype is float32"
    PROVENANCE = "a cache layout that the shadow memory models"


class Profile(NamedTuple):
    """What an engine resolved its settings to."""

    block_size: int
    max_model_len: int
    max_num_seqs: int
    token_budget: int
    chunk: int  # the most prompt tokens that a request gets in one step
    blocks: int
    slots: int  # Mamba slots or worker rows
    groups: tuple[Group, ...]
    features: frozenset[Feature]
    pending_table: str  # what vLLM calls its table of finished IDs
    lookahead: int = 0  # tokens that a step may reserve beyond the ones it computes
    chunks_prompts: bool = False
    steps_per_decision: int = 1
    reserves_prompt: bool = False  # a whole prompt's blocks are taken before its first chunk
    in_flight: int = 1  # decisions that may be outstanding at once
    matches_inside_blocks: bool = False  # a prefix hit may end within a block
    # A client that reads gets sampled tokens once it is owed this many. 0 where we see no samples.
    stream_interval: int = 0
    tolerance: float = 0.0  # for logprobs, at the model's precision
    # Requested settings that the engine lacks or changed, each with what became of it.
    altered: tuple[tuple[str, str], ...] = ()
    offloads: bool = False
    makes_up_tokens: bool = False  # by `made_up_token`

    def admits(self, prompt: int) -> bool:
        return 0 < prompt < self.max_model_len


class Build(NamedTuple):
    """The vLLM under test."""

    version: str
    backend: str
    fronts: tuple[str, ...]
    presets: tuple[str, ...]
    settings: frozenset[str]
    tunable: frozenset[str]  # those worth drawing on this engine
    slow_batches: bool  # a step's cost grows steeply with the batch
    has_core_process: bool = False  # behind its async front
    most_workers: int = 1


class Devices(NamedTuple):
    """The accelerators that a vLLM could use."""

    number: int
    what: str = ""
    problem: str | None = None  # why there is none


class Setup(NamedTuple):
    """What one engine is started with."""

    model: str
    front: str
    settings: Settings
