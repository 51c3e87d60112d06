"""What the checks need to know of whatever holds blocks in a transfer.

This class is what holds for every connector, and stands in where an engine has none.
"""

from collections.abc import Collection
from typing import ClassVar, NamedTuple

from conformance.check.block_contents import Memory
from conformance.check.requests import Request
from conformance.observation.calls import Transfer
from conformance.observation.events import Moved
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Units


class Completion(NamedTuple):
    """The scheduler was told that a transfer is over."""

    name: str
    way: str  # load or send
    was_under_way: bool
    was_freed: bool  # an earlier report had given its ended request's blocks back


class Transfers:
    KINDS: ClassVar[dict[str, type["Transfers"]]] = {}
    kind: ClassVar[str] = ""  # as the probe names it in the `Profile`
    # Steps, since a device copies in its own time while empty steps follow one another quickly.
    patience: ClassVar[int] = 500
    hears_endings: ClassVar[bool] = False  # we see when it is told of one

    def __init_subclass__(cls) -> None:
        Transfers.KINDS[cls.kind] = cls

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.loading: set[Request] = set()  # a prefix is on its way into their blocks
        self.unused_loads: set[Request] = set()  # on its way or there, and they have not run since
        self.sending: set[Request] = set()  # they have ended, and the connector keeps their blocks
        self.unanswered: set[Request] = set()  # it does not yet know what it has of them
        self.in_use: dict[Request, Units] = {}  # what each transfer writes or reads
        self.awaited: dict[Request, set[int]] = {}  # the ranks on which the trace must yet end it
        self.announced: dict[str, None] = {}  # over on the worker, and the scheduler not yet told

    def begin_load(self, request: Request) -> None:
        self.loading.add(request)
        self.unused_loads.add(request)

    def end_load(self, request: Request) -> None:
        self.loading.discard(request)

    def holds_blocks_of(self, request: Request) -> bool:
        """Whether its blocks may outlast it."""
        return request in self.loading or request in self.sending

    def let_end(self, op: Transfer) -> None:
        """The trace has ended a transfer."""

    def may_fail(self, request: Request) -> bool:
        """Whether its load may, for all that we know."""
        return True

    def silences(self, silent: set[Request]) -> dict[str, Collection[Request]]:
        """Those whose transfers are never reported, by cause."""
        return {
            "a load is never reported": silent & self.loading,
            "a send is never reported": silent & self.sending,
        }

    # The shadow memory calls the rest, in the worker's order of events.

    def attach(self, memory: Memory) -> None:
        """Before anything has run."""

    def begin_execution(self) -> None:
        """The worker has received its next batch."""

    def load_at_once(self) -> None:
        """It has zeroed and copied blocks, and the model is next."""

    def move(self, moved: Moved) -> None:
        raise NotImplementedError(f"the model of the connector {self.kind!r} moves no blocks")

    def void_blocks(self) -> frozenset[int]:
        """Those that this execution may read amiss, since its results will be dropped."""
        return frozenset()

    def suspect(self, block: int) -> str | None:
        """For a block that a transfer filled: what is at fault, should its content be wrong."""
        return None
