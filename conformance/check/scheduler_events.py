"""What the ledger makes of the events of the scheduler, its block pool and the worker."""

from collections.abc import Callable
from typing import Any

from conformance.check import accounting_events, decisions, limits
from conformance.check.encoder import EncoderCache
from conformance.check.ledger import Ledger
from conformance.check.requests import Phase, Request
from conformance.observation.events import (
    Acquired,
    Admitted,
    Cleared,
    Clearing,
    Deciding,
    EncoderCleared,
    Ended,
    Evicted,
    Excused,
    Executed,
    FreeCalled,
    IdsTaken,
    Loading,
    Preempted,
    Published,
    Released,
    Sampled,
)
from conformance.observation.profile import Feature


def _admitted(ledger: Ledger, event: Admitted) -> None:
    call = ledger.last.call
    assert call, "vLLM admitted a request outside an add"
    label = f"{call.label}/{len(call.requests)}" if call.facts.n > 1 else call.label
    request = ledger.latest_request[event.name] = Request(event.name, label, call, ledger.decisions)
    call.requests += (request,)
    if Feature.STREAMS in ledger.profile.features:
        # A request may be overtaken while it is rendered.
        request.arrival = event.arrival
    if ledger.shadow:
        ledger.shadow.admit(event.name, call.facts)
    if call.facts.images:
        ledger.encoder = ledger.encoder or EncoderCache()
        ledger.encoder.admit(event.name, event.image_keys, call.facts.images)
    ledger.unsettled[request] = ledger.in_phase[request.phase][request] = None
    ledger.unsettled_uses.setdefault(event.name, []).append(request)
    ledger.runnable += 1
    if ledger.profile.limits.queued:
        ledger.last.excesses += limits.of_queue(ledger.profile, request, len(ledger.live()))
    if call.is_compiling:
        ledger.move(request, Phase.COMPILING)


def _ended(ledger: Ledger, event: Ended) -> None:
    for request in ledger.unsettled_uses.get(event.name, ()):
        if request.phase is not Phase.ENDED:
            request.ended_while = request.phase
            if ledger.reuse:
                ledger.reuse.hits.interrupt(event.name)
                ledger.reuse.calm.is_calm &= event.reason in ("length", "stop")
            request.ended_by, request.ended_after = event.reason, ledger.decisions
            ledger.move(request, Phase.ENDED)
            ledger.last.ended.append(request)
            return


def _preempted(ledger: Ledger, event: Preempted) -> None:
    request = ledger.latest_request[event.name]
    reached, request.reached, request.loaded = request.reached, 0, 0
    request.preemptions += 1
    if ledger.accounts:
        ledger.accounts.preempted += 1
    if ledger.reuse:
        ledger.reuse.hits.interrupt(event.name)
    # A reset or a failed load names its own victims.
    is_chosen = ledger.last.decided and not (ledger.last.is_resetting or ledger.last.is_answered)
    if ledger.order and is_chosen:
        ledger.last.out_of_turn += ledger.order.of_preemption(request, reached)
    request.preempted_in = ledger.decisions
    if request.phase is not Phase.ENDED:
        ledger.move(request, Phase.PREEMPTED)
    ledger.last.preempted += (request,)
    ledger.for_shadow(event)


def _deciding(ledger: Ledger, event: Deciding) -> None:
    ledger.decisions += 1
    ledger.last.decided, ledger.last.is_answered, ledger.last.loads_begun = True, False, 0
    ledger.for_shadow(event)


def _evicted(ledger: Ledger, event: Evicted) -> None:
    if ledger.reuse:
        ledger.reuse.evicted(event)
    ledger.for_shadow(event)


def _published(ledger: Ledger, event: Published) -> None:
    if ledger.reuse:
        ledger.reuse.published(event)
    ledger.for_shadow(event)


def _clearing(ledger: Ledger, event: Clearing) -> None:
    ledger.last.is_resetting = True


def _cleared(ledger: Ledger, event: Cleared) -> None:
    ledger.last.is_resetting = False
    if event.has_succeeded:
        if ledger.reuse:
            ledger.reuse.cleared(ledger.last.op, not ledger.runnable)
        ledger.for_shadow(event)
    elif ledger.reuse:
        ledger.reuse.calm.is_calm = False


def _encoder_cleared(ledger: Ledger, event: EncoderCleared) -> None:
    ledger.clearing, ledger.last.has_cleared = None, True
    if ledger.encoder:
        ledger.encoder.clear()


def _excused(ledger: Ledger, event: Excused) -> None:
    ledger.last.is_excused = True


def _ids_taken(ledger: Ledger, event: IdsTaken) -> None:
    ledger.last.ids_taken_by = event.by


def _executed(ledger: Ledger, event: Executed) -> None:
    last = ledger.last
    # One decision is one delivery, however many executions it feeds.
    carried = ledger.decision_carried if ledger.executed_decision == ledger.decisions else ()
    ledger.executed_decision, ledger.decision_carried = ledger.decisions, event.finished
    for name in event.finished:
        if name not in carried:
            _deliver(ledger, name)
    for rank, told in enumerate(event.told_to_ranks) if event.finished else ():
        last.untold_ranks += tuple((name, rank) for name in event.finished if name not in told)
    last.executed = True
    last.ran |= bool(event.work)
    if ledger.encoder:
        last.encoding = ledger.encoder.play(event)
    if ledger.reuse and event.copies:
        ledger.reuse.hits.copy(event.copies)
    if ledger.order:
        decisions.review(ledger, ledger.order, event)
    for work in event.work:
        request = ledger.latest_request[work.name]
        # Otherwise a decision that lasts several steps still runs an earlier use of the name.
        if request.admitted_after != ledger.decisions:
            last.work.append(work)
            if ledger.accounts:
                accounting_events.scheduled(ledger, request, work)
            if work.tokens is not None and not request.on_worker:
                request.first_hit = work.start
            if ledger.reuse:
                if work.tokens is not None:
                    ledger.reuse.admitted(request, work, last)
                ledger.reuse.hits.compute(work)
            request.starts = (work.start, *request.starts[: ledger.profile.in_flight - 1])
            _ran(ledger, request, work.start + work.length)
    ledger.for_shadow(event)


def _ran(ledger: Ledger, request: Request, end: int) -> None:
    if end > request.reached:
        request.reached = end
    if end > request.furthest:
        request.furthest, ledger.last.advanced = end, True
    phase = Phase.DECODE if end >= request.call.context else Phase.PREFILL
    if phase is not request.phase:
        request.on_worker = ledger.last.changed_rights = True
        ledger.latest_on_worker[request.name] = request
        ledger.transfers.unused_loads.discard(request)
        if request.is_runnable:
            ledger.move(request, phase)


def _deliver(ledger: Ledger, name: str) -> None:
    # Where an engine reuses names, a delivery is for the oldest use that is owed one.
    request = ledger.latest_request.get(name)
    for use in ledger.unsettled_uses.get(name, ()):
        if use.phase is Phase.ENDED and not use.deliveries:
            request = use
            break
    if request:
        request.deliveries += 1
    ledger.last.delivered.append((name, request))


def _sampled(ledger: Ledger, event: Sampled) -> None:
    ledger.last.is_answered = True
    ledger.last.samplings += 1
    if ledger.accounts:
        accounting_events.sampled(ledger, event)
    for name, tokens in event.tokens.items():
        ledger.latest_request[name].sampled += tokens
        if ledger.reuse and tokens:
            ledger.reuse.hits.begin_answer(ledger.latest_request[name])
        if len(tokens) > 1:
            ledger.last.accepted_drafts += len(tokens) - 1
    if ledger.shadow:
        bad_reads, clashes = ledger.shadow.play(event.tokens)
        if bad_reads or clashes:
            ledger.last.bad_reads += tuple(bad_reads)
            ledger.last.clashes += tuple(clashes)
        if ledger.shadow.unzeroed:
            ledger.last.unzeroed += tuple(ledger.shadow.unzeroed)
        if ledger.shadow.lost_hits:
            ledger.last.lost_hits += tuple(ledger.shadow.lost_hits)


def _acquired(ledger: Ledger, event: Acquired) -> None:
    ledger.last.acquired += len(event.units)
    ledger.references[event.pool].update(event.units)
    ledger.acquired_after[event.pool].update(dict.fromkeys(event.units, ledger.decisions))
    if ledger.reuse:
        ledger.reuse.acquired(event, ledger.last)
    if event.are_new:
        ledger.last.freed -= len(event.units)
        _evicted(ledger, Evicted(event.units, are_reused=True))


def _released(ledger: Ledger, event: Released) -> None:
    counts = ledger.references[event.pool]
    ledger.last.freed += len(event.units)
    for unit in event.units:
        if counts.get(unit):
            counts[unit] -= 1
        else:
            ledger.last.over_released += ((event, unit),)
    if ledger.reuse:
        ledger.reuse.released(event.units, counts)


def _free_called(ledger: Ledger, event: FreeCalled) -> None:
    if request := ledger.latest_request.get(event.name):
        if event.sequence in request.freed and not event.held_blocks:
            ledger.last.repeated_frees += (event,)
        request.freed += (event.sequence,)


def _loading(ledger: Ledger, event: Loading) -> None:
    request = ledger.latest_request[event.name]
    ledger.transfers.begin_load(request)
    ledger.loads_in_vain += request.has_awaited_load
    request.has_awaited_load = True
    if ledger.accounts:
        ledger.accounts.admissions += 1
    last, under_way = ledger.last, len(ledger.transfers.loading)
    last.loads_begun += 1
    last.excesses += limits.of_load(ledger.profile, request, last.loads_begun, under_way)
    if request.phase is not Phase.ENDED:
        ledger.move(request, Phase.WAITING)


HANDLERS: dict[type, Callable[[Ledger, Any], None]] = {
    Admitted: _admitted,
    Ended: _ended,
    Preempted: _preempted,
    Deciding: _deciding,
    Evicted: _evicted,
    Published: _published,
    Clearing: _clearing,
    Cleared: _cleared,
    EncoderCleared: _encoder_cleared,
    Excused: _excused,
    IdsTaken: _ids_taken,
    Executed: _executed,
    Sampled: _sampled,
    Acquired: _acquired,
    Released: _released,
    FreeCalled: _free_called,
    Loading: _loading,
}
