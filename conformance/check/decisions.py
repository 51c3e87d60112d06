"""Holds one decision against the order of scheduling, and against the operator's limits."""

from conformance.check import limits
from conformance.check.ledger import Ledger
from conformance.check.requests import Phase, Request
from conformance.check.scheduling_order import SchedulingOrder
from conformance.observation.events import Executed, Work


def review(ledger: Ledger, order: SchedulingOrder, event: Executed) -> None:
    """Before the ledger has moved any request of the batch."""
    last = ledger.last
    batch = [(ledger.latest_request[work.name], work) for work in event.work]
    admitted = [request for request, work in batch if work.tokens is not None]
    if admitted:
        last.out_of_turn += order.of_admissions(admitted, ledger.decisions)
    for request, work in batch:
        last.out_of_turn += order.of_work(request, work, event.skips_drafts)
    _keep_limits(ledger, batch, admitted)
    could_run = ledger.runnable + len(last.preempted) > len(event.work)
    if not ledger.paused and (
        could_run or ledger.in_phase[Phase.PREFILL] or admitted or ledger.profile.always_drafts
    ):
        free = (last.before.blocks.free_count or 0) - last.acquired
        if not last.preempted:
            last.out_of_turn += order.of_batch(event.work, admitted, free)
        # A prompt that was left out may have taken a victim, and still have lacked room.
        elif ledger.in_phase[Phase.PREFILL].keys() <= {request for request, _ in batch}:
            last.out_of_turn += order.of_victims(last.preempted, free)


def _keep_limits(
    ledger: Ledger, batch: list[tuple[Request, Work]], admitted: list[Request]
) -> None:
    last, profile = ledger.last, ledger.profile
    last.excesses += limits.of_batch(profile, batch)
    # A load and a session have had their blocks since an earlier decision.
    if admitted and not (profile.connector or any(r.call.facts.resumable for r in admitted)):
        free = (last.before.blocks.free_count or 0) + last.freed
        last.excesses += limits.of_admissions(profile, batch, free)
