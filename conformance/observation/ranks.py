"""Where data-parallel ranks stand after a transition, and what is on its way between them."""

from typing import NamedTuple

# Where a rank's busy loop may be held. Any other place is a collective, named as in vLLM.
IDLE, READY = "idle", "ready"
FORWARD = "a forward pass"


class RankState(NamedTuple):
    at: str
    is_paused: bool
    is_asleep: bool
    passes: int  # forward passes that it has begun, real or dummy
    collective: str = ""  # which of those in a forward pass it waits in

    @property
    def is_blocked(self) -> bool:
        """In a collective. It takes no input until the other ranks have joined that."""
        return self.at not in (IDLE, READY)


class RanksSeen(NamedTuple):
    ranks: tuple[RankState, ...]
    in_transit: tuple[tuple[str, int], ...]  # each link that has a message, and its rank
    is_calling: bool  # the operator's latest call has yet to return
    answer: object  # of that call
    # What the front end believes.
    loads: tuple[int, ...]
    is_wave_on: bool
