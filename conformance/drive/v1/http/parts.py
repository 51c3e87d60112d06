"""Cut one transition's events where the server sent the core another request.

The ledger follows one call at a time. The front end's events and the core's come apart, but each
side marks every request at the same place in its own order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from conformance.drive.v1.step_control import Arriving
from conformance.observation.calls import AbortRequests, AddRequest, Serve
from conformance.observation.clients import Dropped
from conformance.observation.events import Called, Event, Failed, Observation, is_silent
from conformance.observation.snapshot import Snapshot


class Sending(NamedTuple):
    name: str
    called: Called | None  # None for another child of the call that was sent last


class FromCore(NamedTuple):
    events: Sequence[Any]
    snapshot: Snapshot | None


class Unsent(NamedTuple):
    """A call that the core never heard of, and that so changed nothing there."""

    events: Sequence[Event]


def _overtakes(dropped: Dropped, parts: Sequence[Sequence[Event]]) -> bool:
    """In a step, the core takes an abort before the requests that were sent ahead of it."""
    first, *later = (each.op for part in parts for each in part if type(each) is Called)
    is_new = any(type(op) is AddRequest and op.facts.id == dropped.id for op in later)
    return type(first) is AbortRequests and first.mid_step and not is_new


def cut(whole: Observation, before: Snapshot) -> Observation:
    events: Sequence[Any] = whole.events
    parts: list[list[Event]] = [[]]
    snapshots: list[Snapshot | None] = []  # of the parts that the core is done with
    unsent: list[list[Event]] = []
    part_of: dict[str, int] = {}
    for event in events:
        if type(event) is Sending:
            parts += [[event.called]] if event.called else []
            part_of[event.name] = len(parts) - 1
        elif type(event) is Unsent:
            unsent.append(list(event.events))
        elif type(event) is FromCore:
            for each in event.events:
                if type(each) is Arriving:
                    before = each.snapshot or before
                    snapshots += [before] * (part_of.get(each.name, 0) - len(snapshots))
                else:
                    parts[len(snapshots)].append(each)
            before = event.snapshot or before
        elif type(event) is Dropped and _overtakes(event, parts):
            parts[0].append(event)
        else:
            parts[len(snapshots) if type(event) is Failed else -1].append(event)
    if not whole.snapshot:
        parts, unsent = parts[: len(snapshots) + 1], []
    parts += unsent
    snapshots += [whole.snapshot] * (len(parts) - len(snapshots))
    called = parts[0][0]
    if len(parts) > 1 and called == Called(Serve()) and is_silent(parts[0]):
        parts[1][1:1] = parts[0][1:]
        del parts[0], snapshots[0]
    *earlier, last = map(Observation, map(tuple, parts), snapshots)
    return last._replace(earlier=tuple(earlier))
