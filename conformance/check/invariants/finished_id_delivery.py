"""Every ended request is reported to the worker exactly once, on time, and no live one is.

The worker frees a request's slot only when it is told. The ID is due with the first decision that
begins after the scheduler learned of the ending and that reaches the model runner. Where there are
several workers, each must be told. A connector is told of every ending, once and at once. Not
checked: requests that ended before the worker saw them, which hold nothing there.
"""

from collections.abc import Iterator

from conformance.check import causes
from conformance.check.ledger import Ledger
from conformance.check.registry import on_snapshot
from conformance.check.requests import Phase, Request
from conformance.check.violations import Signature, Violation
from conformance.observation.snapshot import Snapshot

_ENDINGS = {
    "abort": "was aborted",
    "ignored": "was dropped as too long",
    "length": "reached its length",
    "stop": "stopped on a token",
}


@on_snapshot(order=40)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last, table = ledger.last, ledger.profile.pending_table
    for request in last.in_question:
        if not request.on_worker or request.deliveries:
            continue
        if request.name not in seen.pending_finished:
            yield _violation("lost", causes.of_lost_id(ledger, request), request, "was never told")
        elif ledger.executed_decision > request.ended_after:
            yield _violation("late", f"step: left in {table}", request, "ran on without being told")
    for request in last.ended if ledger.transfers.hears_endings else ():
        if request.handovers != 1:
            kind, how = ("duplicate", "twice") if request.handovers else ("lost", "never")
            yield Violation(
                Signature("finished-id-delivery", kind, f"connector: {how} told"),
                f'"{request.label}" has ended, and the connector was {how} told',
                (request.label,),
            )
    for name, rank in last.untold_ranks:
        if (missed := ledger.latest_request.get(name)) and missed.on_worker:
            cause = "executor: told to some ranks only"
            yield _violation("lost", cause, missed, f"of rank {rank} was never told")
    for name, delivered in last.delivered:
        if delivered is None:
            yield Violation(
                Signature("finished-id-delivery", "unknown", table),
                f'the worker was told that "{name}" had ended, but no such request was added',
            )
        elif delivered.phase is not Phase.ENDED:
            yield Violation(
                Signature(
                    "finished-id-delivery", "premature", f"{delivered.phase}: put in {table}"
                ),
                f'the worker was told that "{delivered.label}" had ended while it was still live',
                (delivered.label,),
            )
        elif delivered.deliveries > 1:
            cause = f"{causes.of_ending(delivered)}: repeated from {table}"
            yield _violation("duplicate", cause, delivered, "was told more than once")


def _violation(kind: str, cause: str, request: Request, worker: str) -> Violation:
    ending = _ENDINGS.get(request.ended_by, f"ended ({request.ended_by})")
    return Violation(
        Signature("finished-id-delivery", kind, cause),
        f'"{request.label}" {ending}, but the worker {worker}',
        (request.label,),
    )
