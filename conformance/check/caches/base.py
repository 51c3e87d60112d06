"""What the checks and the search need to know of a kind of cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from conformance.check.block_contents import Content, Memory, Sequence, Span
from conformance.check.requests import Request
from conformance.observation.profile import Profile


class Need(NamedTuple):
    """The block in this column of a sequence's table must hold these positions."""

    column: int
    start: int
    end: int


class Task(NamedTuple):
    """One sequence's part in a step. The sequence already has the tokens that the step sampled."""

    sequence: Sequence
    start: int
    end: int
    drafts: int = 0  # the last so many positions
    sent: int = 0  # for an admission, the tokens that the worker was sent

    @property
    def is_admission(self) -> bool:
        return bool(self.sent)


class Sizes(NamedTuple):
    """Those of an engine that is yet to be started."""

    block: int
    length: int  # of the longest request
    tokens_in_flight: int
    drafts: int
    is_caching: bool


Misses = list[tuple[Task, Need]]


class Cache(ABC):
    """It keeps no state of its own: that is in the memory and in each sequence's table."""

    KINDS: ClassVar[dict[str, type["Cache"]]] = {}
    kind: ClassVar[str]  # as the probe names it in a `Group`
    layer: ClassVar[str]  # for a cause
    holds: ClassVar[str]  # for a message
    grows: ClassVar[bool]  # a longer sequence needs more blocks
    cuda_block: ClassVar[int] = 1  # CUDA's kernels take block sizes that are multiples of this

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Cache.KINDS[cls.kind] = cls

    def __init__(self, profile: Profile, index: int) -> None:
        self.profile, self.index = profile, index
        _, self.block_size, self.details = profile.groups[index]

    @abstractmethod
    def most_blocks(self, request: Request) -> int:
        """What a running request may hold."""

    @abstractmethod
    def blocks_to_start(self, sizes: Sizes) -> int:
        """About what vLLM asks for one request of the greatest length, or it will not start."""

    @abstractmethod
    def hit_needs(self, length: int) -> Iterable[Need]:
        """What must be there for a sequence to go on after so many tokens."""

    def loaded(self, table: tuple[int, ...], start: int, tokens: list[int]) -> dict[int, Content]:
        """What a connector puts in which blocks, to load these tokens from `start` on."""
        return {
            table[column]: Content(self.index, (Span(first, end, tokens),))
            for column, first, end in self._to_load(start, len(tokens))
            if column < len(table) and table[column]
        }

    def _to_load(self, start: int, end: int) -> Iterable[Need]:
        return self.hit_needs(end)

    def admit(self, sequence: Sequence) -> None:  # noqa: B027
        """The worker has been sent this sequence afresh."""

    def prepare(self, memory: Memory, tasks: list[Task]) -> None:  # noqa: B027
        """Copies that the worker makes just before the model. Only a transfer can come between."""

    def read_first(self, memory: Memory, tasks: list[Task]) -> Misses:
        """What the model reads before it writes anything."""
        return []

    @abstractmethod
    def write(self, memory: Memory, tasks: list[Task]) -> None: ...

    def save_checkpoint(self, memory: Memory, task: Task, offset: int, block: int) -> None:  # noqa: B027
        """As the scheduler has ordered. Only a state that moves has any."""

    def read_last(self, memory: Memory, tasks: list[Task]) -> Misses:
        """What the model reads once it has written everything."""
        return []
