"""A legal operation neither raises, hangs nor kills the process. An illegal one changes nothing.

An input is illegal if it is empty, or with its first token would pass the model's length. It
may be refused with an exception, or be accepted and then ended without running, as V0 does.
Nor may more input take a session past that length, or a batch have no real token for a request,
or more adapters than fit, or run while the engine sleeps. An engine starts, or vLLM refuses its
settings on purpose. It may also refuse, with a reason and no change of state, a request that has
plain fields, or that comes under a limit on the queue, a pause of generation or a new setting.

What fails in a step in which a connector broke its contract is put down to that.
"""

import signal
from collections.abc import Iterator

from conformance.check import causes
from conformance.check.invariants import connector_contract
from conformance.check.ledger import Ledger
from conformance.check.registry import on_events, on_snapshot
from conformance.check.violations import Signature, Violation
from conformance.observation.calls import CALL_NAMES, AbortRequests, EngineCall
from conformance.observation.events import Failed
from conformance.observation.snapshot import Snapshot


@on_events(order=50)
def check(ledger: Ledger) -> Iterator[Violation]:
    last = ledger.last
    yield from _impossible_work(ledger)
    if (failure := last.failure) and not (last.is_refusal or any(connector_contract.check(ledger))):
        yield in_transition(last.at_fault, failure, *causes.of_crash(ledger))


def in_transition(
    op: EngineCall, failure: Failed, circumstance: str, culprits: tuple[str, ...]
) -> Violation:
    # What fails in a step fails in the step, whatever arrives meanwhile.
    name = "step" if isinstance(op, AbortRequests) and op.mid_step else CALL_NAMES[type(op)]
    return Violation(
        Signature(
            "no-crash", failure.how, f"{name}{circumstance}: {failure.error} in {failure.where}"
        ),
        f"{name} {_what_it_did(failure)}",
        culprits,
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


@on_snapshot(order=20)
def check_refusal(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last = ledger.last
    if last.failure and (last.may_be_refused or not last.legal) and not seen.is_as(last.before):
        op = CALL_NAMES[type(last.op)]
        yield Violation(
            Signature("no-crash", "refusal-changed-state", f"{op}: {last.failure.where}"),
            f"an illegal {op} was refused, but not before it had changed the engine's state",
        )


def _too_many_adapters(ledger: Ledger) -> Iterator[Violation]:
    batch = [ledger.latest_request[work.name] for work in ledger.last.work]
    adapters = {request.call.facts.adapter for request in batch} - {0}
    if len(adapters) > (most := ledger.profile.max_adapters):
        yield Violation(
            Signature("no-crash", "impossible-batch", "step: more adapters than max_loras"),
            f"the worker was told to run {len(adapters)} adapters at once, and has room for {most}",
            tuple(request.label for request in batch if request.call.facts.adapter),
        )


def _impossible_work(ledger: Ledger) -> Iterator[Violation]:
    if ledger.asleep and ledger.last.ran and not (ledger.clearing or ledger.last.has_cleared):
        yield Violation(
            Signature("no-crash", "impossible-batch", "step: the engine is asleep"),
            f"the model was run without its {' and '.join(sorted(ledger.asleep))}",
        )
    if ledger.profile.max_adapters:
        yield from _too_many_adapters(ledger)
    if (encoding := ledger.last.encoding) and encoding.encoded > ledger.profile.encoder_budget:
        yield Violation(
            Signature("no-crash", "impossible-batch", "step: more to encode than the budget"),
            f"the worker was told to encode {encoding.encoded} tokens of images at once, "
            f"and has room for {ledger.profile.encoder_budget}",
        )
    for work in ledger.last.work:
        request = ledger.latest_request[work.name]
        is_session = request.call.facts.resumable
        # A session needs room for the token that it samples. V0 lets a prompt do without.
        length = len(work.tokens or ()) + 1 if is_session else request.call.inputs[0]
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
