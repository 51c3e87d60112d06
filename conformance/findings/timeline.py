"""A finding's timeline: the state after each transition."""

from typing import NamedTuple

from conformance.trace.ops import Op


class Lane(NamedTuple):
    """One request after a transition. It has a lane while it is live, pending or holds anything."""

    label: str
    phase: str  # waiting, mid-prefill, decoding, preempted, awaiting input or ended
    computed: int  # tokens, in this transition
    held: tuple[int, ...]  # units of each of the row's pools


class Row(NamedTuple):
    """One transition of a timeline, and the state after it."""

    op: Op
    sort: str
    in_drain: bool
    live: tuple[str, ...]
    pending: tuple[str, ...]
    delivered: tuple[str, ...]
    slot_holders: tuple[str, ...]
    pools: tuple[tuple[str, int, int], ...]  # name, held, capacity
    lanes: tuple[Lane, ...] = ()
    unlisted: int = 0  # live requests that a long timeline leaves out of `live` and `lanes`
