"""What the ledger makes of a client's calls, and of the outputs that the client gets."""

from collections.abc import Callable
from typing import Any

from conformance.check.ledger import Ledger
from conformance.check.requests import Call, Phase
from conformance.check.transition import Answer, Transition
from conformance.observation.calls import (
    ABORT_ALL,
    KEEP,
    MEMORIES,
    AbortRequests,
    AddRequest,
    Append,
    Compile,
    EndInput,
    LoadAdapter,
    MethodCalled,
    Pause,
    Read,
    Release,
    Resume,
    Step,
    Transfer,
    Wait,
)
from conformance.observation.clients import Clients, Conversed, Dropped, Load, Sent
from conformance.observation.events import (
    Called,
    Failed,
    Output,
    Received,
)


def _called(ledger: Ledger, event: Called) -> None:
    op, tokens = event
    last = ledger.last = Transition(op, ledger.snapshot, tokens)
    if type(op) is Step:
        if ledger.profile.connector:
            last.was_transferring = ledger.is_transferring
        ledger.holds_outputs = op.hold
        for request in ledger.unsettled if op.hold else ():
            request.call.has_lagged = True
        return
    if ledger.reuse and ledger.reuse.loads:
        ledger.reuse.called(op, not (ledger.runnable or ledger.is_transferring or ledger.clearing))
    if type(op) is AddRequest:
        ledger.begin_call(op.facts, tokens)
    elif type(op) is Compile:
        _compiled(ledger, ledger.latest_call[op.id], op.fails)
    elif type(op) is Append:
        last.call = ledger.latest_call[op.id]
        last.legal = ledger.profile.admits(op.prompt)
    elif type(op) is EndInput:
        last.call = ledger.latest_call[op.id]
        last.call.end_input()
    elif type(op) is Read:
        for call in ledger.calls_of(op.id):
            call.reads = True
    elif type(op) is Release:
        last.call = ledger.latest_call[op.id]
    elif type(op) is AbortRequests:
        ledger.holds_outputs &= not op.mid_step
        last.aborted = tuple(filter(None, map(ledger.latest_call.get, op.ids)))
        for call in last.aborted:
            call.aborted |= call.is_open
    elif type(op) is Pause:
        _pausing(ledger, op)
    elif type(op) is Transfer:
        ledger.transfers.let_end(op)
    elif type(op) is MethodCalled:
        last.may_be_refused = op.may_refuse


def _pausing(ledger: Ledger, pause: Pause) -> None:
    ledger.clearing = pause if pause.clears else None
    if pause.mode == ABORT_ALL:
        ledger.holds_outputs = False
        ledger.last.dismissed = ledger.live()
        for request in ledger.last.dismissed:
            request.call.is_dismissed = True


def _compiled(ledger: Ledger, call: Call, fails: bool) -> None:
    call.is_compiling, call.grammar_has_failed = False, fails
    for request in call.requests:
        if request.phase is Phase.COMPILING:
            ledger.move(request, Phase.WAITING)


def complete_call(ledger: Ledger) -> None:
    """The part of a call's meaning that holds only once it has returned."""
    op, call = ledger.last.op, ledger.last.call
    if ledger.last.ended or type(op) in (Append, Compile):
        # What was in the way may be gone, or new work may have come.
        ledger.steps_without_work = ledger.steps_without_advance = ledger.steps_transferring = 0
    if type(op) not in (Step, Wait, Transfer) or (type(op) is Transfer and op.fails):
        ledger.loads_in_vain = 0
    if type(op) is Step:
        _count_step(ledger)
    elif call and type(op) is AddRequest:
        ledger.keep_call(call)
    elif call and type(op) is Append:
        call.append(op, ledger.last.tokens)
        for request in call.requests:
            if request.phase is Phase.AWAITING:
                ledger.move(request, Phase.WAITING)
    elif type(op) is Pause:
        ledger.paused = True
        ledger.asleep = frozenset(MEMORIES) if op.discards else ledger.asleep
        ledger.rejects_adds = op.mode != KEEP if op.generation else ledger.rejects_adds
    elif type(op) is Resume:
        ledger.asleep = ledger.asleep - {op.only} if op.only else frozenset()
        ledger.paused = bool(ledger.asleep)
        ledger.rejects_adds &= ledger.paused
    elif type(op) is MethodCalled and op.discards:
        ledger.asleep |= {op.discards}
    elif type(op) is LoadAdapter:
        ledger.adapters[op.adapter] = op


def _count_step(ledger: Ledger) -> None:
    last = ledger.last
    moved = last.advanced or bool(last.ended)
    is_at_rest = last.is_excused or (ledger.paused and not ledger.clearing)
    ledger.steps_awaiting_trace = 0 if moved else ledger.steps_awaiting_trace + 1
    if moved or is_at_rest:
        ledger.steps_transferring = ledger.loads_in_vain = 0
    elif ledger.transfers.awaited:
        ledger.steps_without_work = 0
        return
    elif last.was_transferring or not last.looked_up.isdisjoint(ledger.transfers.unanswered):
        ledger.steps_transferring += 1
        ledger.steps_without_work = 0
        return
    if moved or is_at_rest or not (ledger.runnable or ledger.clearing):
        ledger.steps_without_work = ledger.steps_without_advance = 0
        return
    if last.ran:
        # Recomputing has its own bound.
        ledger.steps_without_work = ledger.loads_in_vain = 0
    else:
        ledger.steps_without_work += 1
    ledger.steps_without_advance += 1


def _call_named(ledger: Ledger, name: str) -> Call | None:
    """One that is being added is not yet the latest."""
    call = ledger.last.call
    return call if call and call.facts.id == name else ledger.latest_call.get(name)


def _output(ledger: Ledger, event: Output) -> None:
    last, child = ledger.last, event.child
    if not (call := _call_named(ledger, event.id)):
        last.strays += (event,)
        return
    earlier = call.outputs[child].tokens if child in call.outputs else ()
    new, was_open = event.tokens[len(earlier) :], call.is_open
    has_request = was_open and child < len(call.requests)
    last.answers.append(
        Answer(
            call,
            event,
            was_open,
            earlier,
            call.now_asked,
            call.context,
            call.answered_tokens,
            (has_request and call.requests[child].take_sampled(new)) or not new,
            call.made_up(event, len(earlier)) if ledger.profile.makes_up_tokens else (),
            call.answered >= len(call.inputs) - 1,
            call.answered,
        )
    )
    if new:
        last.advanced = True
    call.outputs[child] = event._replace(prompt=None) if event.prompt else event
    if ledger.reuse and has_request and event.reason:
        ledger.reuse.hits.end_answer(call.requests[child], event)
    if event.finished:
        call.endings += 1
    elif event.reason and call.facts.resumable:
        call.close_answer(event.tokens)
        phase = Phase.AWAITING if call.answered >= len(call.inputs) else Phase.WAITING
        for request in call.requests:
            if request.phase is not Phase.ENDED:
                ledger.move(request, phase)


def _received(ledger: Ledger, event: Received) -> None:
    ledger.last.received += (event,)


def _clients(ledger: Ledger, event: Clients) -> None:
    ledger.clients = event.waiting


def _sent(ledger: Ledger, event: Sent) -> None:
    ledger.last.sent = event


def _dropped(ledger: Ledger, event: Dropped) -> None:
    call = _call_named(ledger, event.id)
    assert call
    ledger.last.aborted += (call,) * (call is not ledger.last.call)
    call.aborted |= call.is_open


def _conversed(ledger: Ledger, event: Conversed) -> None:
    ledger.last.conversed += (event,)


def _load(ledger: Ledger, event: Load) -> None:
    ledger.last.load = event.requests


def _failed(ledger: Ledger, event: Failed) -> None:
    ledger.last.failure = event


HANDLERS: dict[type, Callable[[Ledger, Any], None]] = {
    Called: _called,
    Output: _output,
    Received: _received,
    Clients: _clients,
    Sent: _sent,
    Dropped: _dropped,
    Conversed: _conversed,
    Load: _load,
    Failed: _failed,
}
