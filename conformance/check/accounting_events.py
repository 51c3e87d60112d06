"""What the ledger makes of vLLM's statistics, metrics and cache events."""

from collections.abc import Callable
from typing import Any

from conformance.check.accounts import Router, plus
from conformance.check.ledger import Ledger
from conformance.check.requests import Phase, Request
from conformance.check.transition import Gauges
from conformance.observation.events import (
    Broadcast,
    Counted,
    Logged,
    Lookups,
    Metrics,
    Sampled,
    Shown,
    Work,
)


def scheduled(ledger: Ledger, request: Request, work: Work) -> None:
    accounts, facts = ledger.accounts, request.call.facts
    assert accounts
    # vLLM counts what was proposed, of which only a part may fit the step.
    accounts.most_drafts += ledger.profile.lookahead if work.drafts else 0
    if work.tokens is None:
        return
    accounts.admissions += 1
    lookup = Lookups(1, len(work.tokens), work.start)
    if facts.resumable or facts.per_token or facts.is_opaque or facts.scores_prompt:
        accounts.knows_lookups = False
    elif facts.skips_cache or not ledger.profile.caches_prefixes:
        pass
    elif request.preemptions:
        accounts.later_lookups = plus(accounts.later_lookups, lookup)
    else:
        accounts.first_lookups = plus(accounts.first_lookups, lookup)


def sampled(ledger: Ledger, event: Sampled) -> None:
    accounts = ledger.accounts
    assert accounts
    for name, tokens in event.tokens.items():
        accounts.sampled += len(tokens)
        if (accepted := len(tokens) - 1) > 0:
            request = ledger.latest_request[name]
            accounts.perhaps_accepted += accepted
            # Otherwise the scheduler may drop this output.
            is_plain = not (request.preemptions or request.loaded or request.call.facts.resumable)
            accounts.surely_accepted += accepted * (is_plain and request.phase is not Phase.ENDED)


def _counted(ledger: Ledger, event: Counted) -> None:
    assert ledger.accounts
    ledger.accounts.count(event)
    live, phases = ledger.live(), ledger.in_phase
    # The ledger learns from a session's outputs that it has stopped running.
    is_sure = not any(request.call.facts.resumable for request in live)
    running = len(phases[Phase.PREFILL]) + len(phases[Phase.DECODE]) if is_sure else None
    held = sum(map(bool, ledger.references["cache blocks"].values()))
    ledger.last.gauges += (Gauges(event, len(live), running, held),)


def _logged(ledger: Ledger, event: Logged) -> None:
    assert ledger.accounts
    ledger.accounts.log(event)
    ledger.last.logged += (event,)


def _metrics(ledger: Ledger, event: Metrics) -> None:
    ledger.last.metrics = event


def _broadcast(ledger: Ledger, event: Broadcast) -> None:
    ledger.router = ledger.router or Router()
    ledger.last.cache_events += len(event.events)
    ledger.last.misrouted += tuple(ledger.router.follow(event))


HANDLERS: dict[type, Callable[[Ledger, Any], None]] = {
    Counted: _counted,
    Logged: _logged,
    Metrics: _metrics,
    Broadcast: _broadcast,
    Shown: lambda *_: None,
}
