"""A legal operation neither raises, hangs nor kills the process. An illegal one changes nothing.

An input is illegal if it is empty or leaves no room for a token within the model's length. It
may be refused with an exception, or be accepted and then ended without running, as V0 does.
Nor may more input take a session past that length, or a batch have no real token for a request.
An engine starts, or vLLM refuses its settings on purpose.
"""

import signal
from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.observation.events import Failed
from conformance.observation.snapshot import Snapshot
from conformance.trace.ops import OP_NAMES, ResetPrefixCache


def check(ledger: Ledger) -> Iterator[Violation]:
    last = ledger.last
    failure = last.failure
    yield from _impossible_work(ledger)
    if failure is None or (not last.legal and failure.how == "exception" and last.is_silent):
        return
    # What fails in a step fails in the step, whatever arrives meanwhile.
    op = "step" if last.sort == "abort in step" else OP_NAMES[type(last.op)]
    circumstance, culprits = _circumstance(ledger)
    if isinstance(last.op, ResetPrefixCache) and ledger.profile.offloads:
        circumstance = _held_for_offloading(ledger)
    cause = f"{op}{circumstance}: {failure.error} in {failure.where}"
    yield Violation(
        Signature("no-crash", failure.how, cause),
        f"{op} {_what_it_did(failure)}",
        culprits or _overlong_on_worker(ledger),
        detail=failure.stack,
    )


def between_transitions(during: str, failure: Failed) -> Violation:
    when, who = "between operations", "between two operations, something"
    if during == "start-up" and not is_kill(failure):
        when = who = during
    cause = f"{when}: {failure.error} in {failure.where}"
    message = f"{who} {_what_it_did(failure)}"
    return Violation(Signature("no-crash", failure.how, cause), message, detail=failure.stack)


def is_kill(failure: Failed) -> bool:
    return failure.error == signal.strsignal(signal.SIGKILL)


def is_loss(signature: Signature) -> bool:
    """Whether it took the engine's process with it."""
    return signature.invariant == "no-crash" and signature.kind in ("hang", "exit", "memory")


def _what_it_did(failure: Failed) -> str:
    process = "the engine's process" if failure.rank is None else "a worker's process"
    what = {
        "exception": f"raised {failure.error} in {failure.where}: {failure.message}",
        "hang": f"hung in {failure.where}: {failure.message}",
        "memory": f"ran out of memory in {failure.where}: {failure.message}",
        "exit": f"ended {process} ({failure.error})",
    }[failure.how].rstrip(": ")
    return what if failure.rank is None else f"on rank {failure.rank} {what}"


def check_refusal(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last = ledger.last
    if last.failure and not last.legal and seen != last.before:
        op = OP_NAMES[type(last.op)]
        yield Violation(
            Signature("no-crash", "refusal-changed-state", f"{op}: {last.failure.where}"),
            f"an illegal {op} was refused, but not before it had changed the engine's state",
        )


def _impossible_work(ledger: Ledger) -> Iterator[Violation]:
    for work in ledger.last.work:
        request = ledger.latest_request[work.name]
        is_session = request.call.add.resumable
        # A session needs room for the token that it samples. V0 lets a prompt do without.
        length = len(work.tokens or ()) + 1 if is_session else len(request.call.prompt)
        if length > ledger.profile.max_model_len:
            what = "append: a session" if is_session else "add: a prompt"
            yield Violation(
                Signature("no-crash", "not-refused", f"{what} over max_model_len ran"),
                f'"{request.label}" is longer than the model allows, and was run all the same',
                (request.label,),
            )
        if work.length <= work.drafts:
            yield Violation(
                Signature("no-crash", "impossible-batch", "step: no token to run but drafts"),
                f'the worker was told to run {work.length} tokens of "{request.label}", '
                f"{work.drafts} of them drafts",
                (request.label,),
            )


def _overlong_on_worker(ledger: Ledger) -> tuple[str, ...]:
    """A crash follows from such a request having been let in."""
    limit = ledger.profile.max_model_len
    return tuple(
        r.label
        for r in ledger.live()
        if r.on_worker and r.call.context + r.call.add.resumable > limit
    )


def _held_for_offloading(ledger: Ledger) -> str:
    """What else holds blocks, with a connector, once the running requests are preempted."""
    live = ledger.live()
    if any(r.call.answered and not r.is_running and not r.has_load for r in live):
        return ""
    requests = ledger.latest_request.values()
    if any(r.has_load for r in live) or any(r.is_loading for r in requests):
        return " with blocks held for a load"
    return " with frees deferred" if ledger.profile.in_flight > 1 else ""


def _circumstance(ledger: Ledger) -> tuple[str, tuple[str, ...]]:
    """Several faults end in the same exception when slots run out. Who holds them tells which."""
    last = ledger.last
    pool = last.before.slots
    (holders,) = pool.holders
    wanted = len({(work.name, work.sequence) for work in last.work if work.name not in holders})
    spare = pool.capacity - pool.held
    # Where the model keeps a slot for padding, the last one is not to be had.
    if not wanted or wanted < spare + (pool.free is not None):
        return "", ()
    releasing = {name for name, _ in last.delivered}
    returned = sum(len(holders.get(name, ())) for name in releasing)
    if wanted < spare + returned + (pool.free is not None):
        return " with slots awaiting release" if pool.keeps_preempted else "", ()
    requests = [ledger.holder(pool, name) for name in holders if name not in releasing]
    if leakers := [r.label for r in requests if r and r.ended_by and r not in ledger.unsettled]:
        return " with slots leaked", tuple(leakers)
    preempted = any(request and request.preemptions for request in requests)
    return f" with slots held by {'preempted' if preempted else 'running'} requests", ()
