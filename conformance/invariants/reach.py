"""Which situations a run got into, so that a pass with nothing exercised shows."""

from collections.abc import Iterator

from conformance.invariants.ledger import Ledger
from conformance.invariants.requests import Phase
from conformance.trace.ops import Abort, Add, Op, Step

ILLEGAL = "illegal input"
# Always reported, reached or not.
EXPECTED = (
    *(f"abort: {phase}" for phase in Phase if phase is not Phase.AWAITING),
    "abort: unknown",
    "ended: length",
    "ended: stop",
    "idle step",
    "preemption",
)


def before(ledger: Ledger, op: Op) -> Iterator[str]:
    if isinstance(op, Abort):
        call = ledger.latest_call.get(op.id)
        phases = {request.phase for request in call.requests} if call else {"unknown"}
        yield from (f"abort: {phase}" for phase in phases)
    elif isinstance(op, Add):
        if op.id in ledger.latest_call:
            yield "add: ID used again"
        if op.n > 1:
            yield "add: n above 1"


def after(ledger: Ledger) -> Iterator[str]:
    last = ledger.last
    if not last.legal:
        yield ILLEGAL
    elif last.sort not in ("add", "abort", "step") and not last.failure:
        yield last.sort
    yield from (f"ended: {r.ended_by}" for r in last.ended if r.ended_by != "abort")
    if isinstance(last.op, Step):
        yield from ("preemption" for _ in last.preempted)
    for work in last.work:
        if work.tokens is not None and work.start:
            resumed = ledger.latest_request[work.name].call.answered
            yield "session resumed" if resumed else "prefix cache hit"
        if work.drafts:
            yield "drafts verified"
