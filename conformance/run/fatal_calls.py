"""Where an operator's call often ends the example, so that later examples can go on without it.

An error ends its example, since what followed could not be told from its aftermath. So the way past
a bug that has been met is to leave out the call that meets it.
"""

from collections import Counter
from dataclasses import dataclass, field

from conformance.check.ledger import Ledger
from conformance.observation.calls import KEEP
from conformance.trace.ops import Op, Pause, ResetPrefixCache

Situation = tuple[object, ...]
_LEAST_FALLS, _LEAST_SHARE = 2, 0.4
# One example in so many avoids nothing, since another bug may lie in the same place.
_HEEDLESS_EVERY = 8


@dataclass
class Hazards:
    """Those of one example."""

    avoided: frozenset[Situation] = frozenset()
    risked: list[tuple[Situation, bool]] = field(default_factory=list)  # and whether that ended it


def situations_of(ledger: Ledger, op: Op) -> list[Situation]:
    """The call with each thing apart that may be in its way, since a few examples must tell which.

    Empty for an operation that the rest of an example may depend on.
    """
    if isinstance(op, ResetPrefixCache):
        preempts, mode = op.force, KEEP
    elif isinstance(op, Pause):
        preempts, mode = op.clears, op.mode
    else:
        return []
    profile, transfers = ledger.profile, ledger.transfers
    in_the_way = {
        (request.phase, bool(request.call.answered), profile.in_flight > 1 and profile.connector)
        if request.is_running or not request.call.answered
        else "a session between two inputs"
        for request in ledger.live()
    }
    if transfers.in_use or transfers.unused_loads:
        in_the_way.add("a transfer")
    return [(preempts, mode, profile.pools, each) for each in in_the_way]


class Experience:
    """Of a whole search."""

    def __init__(self) -> None:
        self._tries: Counter[Situation] = Counter()
        self._falls: Counter[Situation] = Counter()
        self._examples = 0

    def note(self, hazards: Hazards) -> None:
        self._examples += 1
        for situation, was_fatal in hazards.risked:
            self._tries[situation] += 1
            self._falls[situation] += was_fatal

    @property
    def to_avoid(self) -> frozenset[Situation]:
        return frozenset(
            situation
            for situation, falls in self._falls.items()
            if falls >= max(_LEAST_FALLS, _LEAST_SHARE * self._tries[situation])
            and self._examples % _HEEDLESS_EVERY
        )
