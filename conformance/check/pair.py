"""What lies between a prefill and a decode engine, and which transfers are overdue.

A hand-over is undisturbed until the prefill engine's part is aborted, its copy fails, a message is
lost, or time passes while nothing can renew its lease. Until then it must succeed with no help from
a time-out. After that it must still be reported, once every time-out has passed.
"""

from collections import Counter
from typing import cast

from conformance.check.block_contents import NOTHING
from conformance.check.ledger import Ledger
from conformance.check.requests import Phase, Request
from conformance.check.transfers.any_connector import FAILED
from conformance.check.transfers.paired import Arrival, Paired
from conformance.observation.calls import (
    AbortRequests,
    AddRequest,
    DelayMessages,
    DeliverMessages,
    Step,
    Wait,
)
from conformance.observation.events import CopyBegun, CopyEnded, Filling, Reported

# For a handshake, a message and its answer, besides the decisions in flight.
_STEPS_TO_ANSWER = 4
_TICKS_IN_A_LEASE = 7  # heartbeats come at every sixth, so each second tick has one
# Of one hand-over, unless the trace makes them fail. Repeated loads copy too, and are named first.
_MOST_COPIES = 2 * Paired.patience
_LET_GO = "a block is copied after the prefill engine has let it go"
_OTHER_STATE = "a block is copied from one with other state"


class Pair:
    def __init__(self, prefill: Ledger, decode: Ledger) -> None:
        assert decode.profile.pairing
        self.prefill, self.decode = prefill, decode
        self.pushes, lease, self._timeout = decode.profile.pairing
        self.tick = max(1, lease // _TICKS_IN_A_LEASE)
        self.copying: dict[str, None] = {}  # clients' IDs
        self.is_delaying = False
        self._sides = {each: cast(Paired, each.transfers) for each in (prefill, decode)}
        self._undisturbed = self._sides[decode].undisturbed
        self.copied: set[str] = set()
        self._failed: set[str] = set()
        self._copies: Counter[str] = Counter()  # since a request last advanced or ended
        # Since anything last happened: each engine's steps, and the seconds.
        self._calm_steps = dict.fromkeys(self._sides, 0)
        self._calm_seconds = 0

    @property
    def awaits_clock(self) -> bool:
        sides = self._sides.values()
        is_overdue = any(side.overdue for side in sides)
        return self._is_calm and not is_overdue and any(side.awaited for side in sides)

    @property
    def is_deadlocked(self) -> bool:
        """Not while the trace holds a copy or messages back."""
        is_late = self._calm_seconds > 2 * (self._timeout + 2 * self.tick)
        return is_late and self.has_work and not (self.copying or self.is_delaying)

    @property
    def copies_for_ever(self) -> bool:
        """Each copy puts the time-outs off, so none of them would end this."""
        return any(copies > _MOST_COPIES for copies in self._copies.values())

    @property
    def has_work(self) -> bool:
        return any(each.runnable or each.is_transferring for each in self._sides)

    @property
    def _is_calm(self) -> bool:
        steps = min(self._calm_steps.values())
        return steps >= _STEPS_TO_ANSWER + self.decode.profile.in_flight and not self.is_delaying

    def follow(self, ledger: Ledger) -> None:
        """After each transition of either engine."""
        last = ledger.last
        match op := last.op:
            case AddRequest(facts) if facts and facts.prefill and ledger is self.prefill:
                self._undisturbed.add(facts.id)
            case AbortRequests() if ledger is self.prefill and last.ended:
                self._undisturbed.difference_update(op.ids)
            case DelayMessages():
                self.is_delaying = True
            case DeliverMessages():
                self.is_delaying = False
                if op.lost:
                    self._undisturbed.clear()
            case Wait():
                self._calm_seconds += op.seconds
                self._undisturbed -= {name for name in self._undisturbed if self._is_at_risk(name)}
        if last.advanced or last.ended:
            self._copies.clear()
        for event in last.between_engines:
            if type(event) is CopyBegun:
                self._copies[event.id] += event.id not in self.copying
                self.copying[event.id] = None
            elif type(event) is CopyEnded:
                self._land(event)
        has_moved = last.advanced or last.ended or last.completions or last.between_engines
        for told in (each for each in last.from_connector if type(each) is Reported):
            failed = ledger.latest_request.keys() & (*told.failed, *told.holding_bad_blocks)
            self._failed.update(ledger.latest_request[each].call.facts.id for each in failed)
        is_loading = Filling in map(type, last.from_connector)
        if has_moved or is_loading or not isinstance(op, Step | Wait):
            self._calm_steps, self._calm_seconds = dict.fromkeys(self._sides, 0), 0
        elif isinstance(op, Step):
            self._calm_steps[ledger] += 1
        for side in self._sides.values():
            self._review(side)

    def _is_at_risk(self, name: str) -> bool:
        """From time that passes. The decode engine renews the lease of what it waits for."""
        decoding = _leg(self.decode, name)
        if self.is_delaying or (self.pushes and decoding in self.decode.transfers.loading):
            return True
        is_wanted = decoding is not None and decoding.phase is not Phase.ENDED
        return _leg(self.prefill, name) in self.prefill.transfers.sending and not is_wanted

    def _land(self, copy: CopyEnded) -> None:
        self.copying.pop(copy.id, None)
        if copy.has_failed:
            self._undisturbed.discard(copy.id)
            del self._copies[copy.id]
        else:
            self.copied.add(copy.id)
        source = self._sides[self.prefill]
        contents = {to: NOTHING if copy.has_failed else source.content(at) for at, to in copy.pairs}
        suspect = _OTHER_STATE if _leg(self.prefill, copy.id) in source.sending else _LET_GO
        suspect = FAILED if copy.has_failed else suspect
        self.decode.for_shadow(Arrival(contents, dict.fromkeys(contents, suspect)))

    def _review(self, side: Paired) -> None:
        side.overdue = {}
        for request in side.in_use if self._is_calm else ():
            if cause := self._why_overdue(request, is_load=request in side.loading):
                side.overdue.setdefault(cause, set()).add(request)
        side.awaited = {} if side.overdue else {request: {0} for request in side.in_use}

    def _why_overdue(self, request: Request, is_load: bool) -> str | None:
        name, way = request.call.facts.id, "load" if is_load else "send"
        other = _leg(self.prefill if is_load else self.decode, name)
        if name in self.copying:
            return None
        if other and other.phase is not Phase.ENDED and (is_load or not other.on_worker):
            return None
        # Blocks stay for their whole lease if nobody asks for a push. A pull turns them down.
        is_declined = bool(not self.pushes and other) and name not in self._failed
        if name in self._undisturbed and (is_load or name in self.copied or is_declined):
            return f"a {way} that nothing has disturbed is not reported"
        if self._calm_seconds >= self._timeout + 2 * self.tick:
            return f"a {way} is not reported after every time-out"
        return None


def _leg(ledger: Ledger, name: str) -> Request | None:
    """That engine's request for a hand-over. An ID is handed over only in its first use."""
    call = ledger.first_call.get(name)
    return call.requests[0] if call and call.facts.prefill and call.requests else None
