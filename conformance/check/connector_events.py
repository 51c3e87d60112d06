"""What the ledger makes of a connector's events."""

from collections.abc import Callable
from typing import Any, cast

from conformance.check.ledger import Ledger
from conformance.check.transfers.any_connector import AnyConnector
from conformance.observation.events import (
    Announced,
    ConnectorRaised,
    CopyBegun,
    CopyEnded,
    Filling,
    HandedOver,
    Loaded,
    LookedUp,
    Moved,
    Reported,
    Shortened,
)


def _loaded(ledger: Ledger, event: Loaded) -> None:
    ledger.transfers.end_load(request := ledger.latest_request[event.name])
    request.call.may_end_in_error |= event.has_failed and ledger.profile.fails_bad_loads
    ledger.last.changed_rights = True


def _looked_up(ledger: Ledger, event: LookedUp) -> None:
    ledger.last.from_connector += (event,)
    ledger.last.looked_up |= {request := ledger.latest_request[event.name]}
    cast(AnyConnector, ledger.transfers).look_up(request, event)


def _filling(ledger: Ledger, event: Filling) -> None:
    ledger.last.from_connector += (event,)
    name, tokens = event.name, event.tokens
    ledger.latest_request[name].loaded = len(tokens)
    if not (event.is_async or ledger.shadow):
        return
    own = ledger.shadow.own_tokens(name, tokens) if ledger.shadow else list(tokens)
    load = cast(AnyConnector, ledger.transfers).fill(ledger.latest_request[name], event, own)
    if not event.is_async:
        ledger.for_shadow(load)


def _handed_over(ledger: Ledger, event: HandedOver) -> None:
    ledger.last.from_connector += (event,)
    request = ledger.latest_request[event.name]
    request.handovers += 1
    cast(AnyConnector, ledger.transfers).hand_over(request, event)


def _announced(ledger: Ledger, event: Announced) -> None:
    ledger.transfers.announced.update(dict.fromkeys(event.names))


def _reported(ledger: Ledger, event: Reported) -> None:
    last, requests = ledger.last, ledger.latest_request
    completions, loads = cast(AnyConnector, ledger.transfers).report(event, requests)
    last.from_connector += (event,)
    last.completions += tuple(completions)
    last.changed_rights = True
    for load in loads:
        ledger.for_shadow(load)
    for name in requests.keys() & (*event.failed, *event.holding_bad_blocks):
        requests[name].call.may_end_in_error = ledger.profile.fails_bad_loads
        if requests[name].is_running:
            last.ran_on_bad_load += (requests[name],)


def _connector_raised(ledger: Ledger, event: ConnectorRaised) -> None:
    ledger.last.from_connector += (event,)


def _shortened(ledger: Ledger, event: Shortened) -> None:
    ledger.latest_request[event.name].call.shorten(event.length)


def _between_engines(ledger: Ledger, event: CopyBegun | CopyEnded) -> None:
    ledger.last.between_engines += (event,)


def _moved(ledger: Ledger, event: Moved) -> None:
    ledger.last.moved += (event,)
    ledger.for_shadow(event)


HANDLERS: dict[type, Callable[[Ledger, Any], None]] = {
    Loaded: _loaded,
    LookedUp: _looked_up,
    Filling: _filling,
    HandedOver: _handed_over,
    Announced: _announced,
    Reported: _reported,
    ConnectorRaised: _connector_raised,
    Shortened: _shortened,
    CopyBegun: _between_engines,
    CopyEnded: _between_engines,
    Moved: _moved,
}
