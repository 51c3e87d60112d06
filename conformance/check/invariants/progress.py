"""While admitted work remains, some request advances within a bounded number of steps.

Advancing is computing a token never computed before, giving output, or ending. Recomputing after a
preemption is not, so that bound allows for redoing everything that is live, twice. Steps that wait
for a store or a load have a far wider bound of their own, as have loads that are made again. A
pause that clears the caches does so within the same bounds, once no request that it waits for is
left.

Not checked: once the engine has paused; while a resumable request awaits input, since it keeps its
place and its blocks, and others may have to wait for them; and, for the same reason, while a
transfer waits for the trace: to end it, or in a pair to step the other engine or let time pass.
"""

from collections.abc import Collection, Iterator

from conformance.check import causes
from conformance.check.ledger import Ledger
from conformance.check.pair import Pair
from conformance.check.registry import on_snapshot
from conformance.check.requests import Phase, Request
from conformance.check.violations import Signature, Violation
from conformance.observation.calls import WAIT, Step
from conformance.observation.snapshot import Snapshot

# More than any pipeline of outstanding decisions, or one multi-step decision, takes to empty.
IDLE_STEPS = 8
_ONLY_TRANSFERS = "nothing but stores and loads is under way"


def is_stuck(ledger: Ledger) -> bool:
    if (
        ledger.steps_without_work > IDLE_STEPS
        or ledger.steps_transferring > ledger.transfers.patience
        or _loads_for_ever(ledger)
    ):
        return True
    # Idle steps on both sides of a transfer add up too, and a stall must not pass for recomputing.
    beyond = ledger.steps_without_advance - IDLE_STEPS - 2 * ledger.profile.lookahead
    return beyond > 0 and ledger.last.ran and beyond > 2 * sum(r.furthest for r in ledger.live())


def _loads_for_ever(ledger: Ledger) -> bool:
    """Steps that wait for the trace are not counted, and a round of loads may have no others."""
    return ledger.loads_in_vain > max(ledger.transfers.patience, 2 * len(ledger.unsettled))


def owed_by_connector(ledger: Ledger) -> dict[str, Collection[Request]]:
    """What everything waits for that only the connector can give, and for whom."""
    # Only a step tells an engine that is idle from one that was not asked to decide.
    if type(ledger.last.op) is not Step or ledger.steps_transferring <= ledger.transfers.patience:
        return {}
    transfers = ledger.transfers
    if not transfers.in_use and _keeps_borrowed_block(ledger):
        return {"a block that it took is never given back": ()}
    if not (transfers.hears_endings and ledger.last.executed and ledger.profile.workers == 1):
        return {}
    silent = {request for request in transfers.in_use if request.name not in transfers.announced}
    owed: dict[str, Collection[Request]] = {
        **transfers.silences(silent),
        "a lookup is never answered": transfers.unanswered & ledger.last.looked_up,
    }
    return {cause: requests for cause, requests in owed.items() if requests}


def _keeps_borrowed_block(ledger: Ledger) -> bool:
    """And does not give each back, to take it again."""
    pools = ledger.snapshot.pools
    taken = [ledger.acquired_after[p.name].get(unit, 0) for p in pools for unit in p.borrowed]
    long_ago = ledger.decisions - ledger.transfers.patience // 2 * ledger.last.decided
    return any(when <= long_ago for when in taken)


def of_pair(pair: Pair) -> Iterator[Violation]:
    """Once both engines have been let go on for as long as either would."""
    labels = tuple(each.label for ledger in (pair.prefill, pair.decode) for each in ledger.live())
    if pair.is_deadlocked:
        cause = "each engine waits for the other, past every time-out"
        yield Violation(Signature("progress", "stalled", cause), cause, labels)
    if pair.copies_for_ever:
        cause = "the same blocks are copied between the engines again and again"
        yield Violation(Signature("progress", "livelock", cause), cause, labels)


@on_snapshot(order=90)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    if type(ledger.last.op) is not Step or not is_stuck(ledger) or owed_by_connector(ledger):
        return
    live = ledger.live()
    if any(request.phase is Phase.AWAITING for request in live):
        return
    labels = tuple(request.label for request in live)
    if _loads_for_ever(ledger):
        message = f"no progress in {ledger.loads_in_vain} repeated loads: {_ONLY_TRANSFERS}"
        yield Violation(Signature("progress", "livelock", _ONLY_TRANSFERS), message, labels)
        return
    if ledger.steps_transferring > ledger.transfers.patience:
        cause = _ONLY_TRANSFERS
        if ledger.transfers.in_use and not ledger.last.executed:
            cause = "the engine is idle while a connector holds blocks"
        message = f"no progress in {ledger.steps_transferring} steps: {cause}"
        yield Violation(Signature("progress", "livelock", cause), message, labels)
        return
    if (pause := ledger.clearing) and not (pause.mode == WAIT and ledger.running()):
        cause = "a pause never clears the caches"
        yield Violation(Signature("progress", "stalled", cause), cause, labels)
        return
    if not live:
        return
    if ledger.steps_without_work > IDLE_STEPS:
        kind, cause, steps = "stalled", causes.of_stall(ledger, live), ledger.steps_without_work
    else:
        kind, cause = "livelock", "the same tokens are computed again and again"
        steps = ledger.steps_without_advance
    yield Violation(
        Signature("progress", kind, cause),
        f"{', '.join(labels[:8])} made no progress in {steps} steps: {cause}",
        labels,
    )
