"""All that can be seen of a run, transition by transition, to hold against another build's."""

from itertools import chain
from typing import NamedTuple

from conformance.check.responses.reading import Malformed, read
from conformance.observation import events
from conformance.observation.clients import Conversed, Exchange
from conformance.observation.events import Observation
from conformance.observation.plain import as_plain
from conformance.trace.ops import Op

# Once two builds differ in one of these, they are no longer in one situation. Causes come first.
STEERING = ("start", "failure", "connector", "work", "pools", "call")
_OF_CONNECTORS = (
    *(events.LookedUp, events.Filling, events.HandedOver, events.Announced, events.Reported),
    *(events.Loading, events.Loaded, events.Moved, events.CopyBegun, events.CopyEnded),
    events.Shortened,
)
# The probes' other events say how vLLM does a thing, which a refactoring may change.
_PARTS: dict[type, str] = {
    events.Executed: "work",
    events.Output: "tokens",
    **dict.fromkeys(_OF_CONNECTORS, "connector"),
}


class Moment(NamedTuple):
    operations: int  # begun by then
    parts: dict[str, list[object]]


class Transcript(NamedTuple):
    moments: list[Moment]
    findings: list[tuple[str, str]]  # each one's invariant and kind
    is_cut_short: bool = False  # the engine lacks what the next operation takes


def moment_of(operations: int, op: Op, seen: Observation) -> Moment:
    parts: dict[str, list[object]] = {"call": [op]}
    for event in chain(*(each.events for each in seen.earlier), seen.events):
        if type(event) is events.Shown:
            parts.setdefault(event.what, []).append(event.value)
        elif type(event) is Conversed:
            parts.setdefault("response", []).extend(map(_as_read, event.exchanges))
        elif type(event) is events.Failed:
            parts["failure"] = [event.error]
        elif part := _PARTS.get(type(event)):
            parts.setdefault(part, []).append(event)
    if seen.snapshot:
        parts["pools"] = [seen.snapshot]
    return Moment(operations, parts)


def _as_read(exchange: Exchange) -> object:
    """Its IDs and times are left out with the rest of what a client does not join."""
    try:
        reply = as_plain(vars(read([exchange]))) if exchange.is_complete else "incomplete"
    except Malformed as error:
        reply = str(error)
    return {"route": exchange.route, "status": exchange.status, "reply": reply}
