"""A connector keeps the promises of vLLM's base class, so that a finding says whose fault it is.

It raises nothing. It offers no more tokens than the request has, leaves one to compute where it
loads at once, and promises no later load of nothing. It reports each load and each send that is
under way, once, and no other. One report frees an ended request's blocks, so it gives no second. A
failed load is also reported as over. With several cache groups it names failed requests, and not
blocks. In the end it answers each lookup, and gives back each reference that it took to a block.
Between two engines, a hand-over that nothing disturbs succeeds before any time-out, and every other
is reported once they have all passed.

Not checked: the bytes that it moves, which is `output-isolation`'s part; vLLM's offloading to host
memory with one worker, which the other invariants follow block by block; and, with several workers,
whose fault it is that a report never comes, which `progress` then names.
"""

from collections.abc import Iterator

from conformance.check.invariants import progress
from conformance.check.ledger import Ledger
from conformance.check.registry import on_events, on_snapshot
from conformance.check.violations import Signature, Violation
from conformance.observation.events import ConnectorRaised, LookedUp, Reported
from conformance.observation.snapshot import Snapshot


@on_events(order=10, where=lambda profile: profile.connector)
def check(ledger: Ledger) -> Iterator[Violation]:
    for event in ledger.last.from_connector:
        if type(event) is LookedUp:
            yield from _check_lookup(ledger, event)
        elif type(event) is Reported:
            yield from _check_failures(ledger, event)
        elif type(event) is ConnectorRaised:
            connector, method, failure = event
            yield Violation(
                Signature("connector-contract", "raised", f"{method}: {failure.error}"),
                f"{connector}.{method} raised {failure.error}: {failure.message}",
                detail=failure.stack,
            )
            return
    for name, way, was_under_way, was_freed in ledger.last.completions:
        if was_freed and was_under_way:
            what = "after another report had freed its blocks"
            yield _breach(ledger, "duplicate-completion", "a load and a send", name, way, what)
        elif not was_under_way:
            what = "and none was under way"
            yield _breach(ledger, "false-completion", f"no {way} under way", name, way, what)


@on_snapshot(order=80, where=lambda profile: profile.connector)
def check_silence(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for cause, requests in progress.owed_by_connector(ledger).items():
        yield Violation(
            Signature("connector-contract", "never-reported", cause),
            f"the connector had {ledger.steps_transferring} steps, but {cause}",
            tuple(sorted(request.label for request in requests)),
        )


def _check_lookup(ledger: Ledger, lookup: LookedUp) -> Iterator[Violation]:
    name, room, tokens, is_async = lookup
    if tokens == 0 and is_async:
        cause = "a later load of no tokens"
    elif tokens is not None and not 0 <= tokens <= room:
        cause = "more tokens than the request has" if tokens > 0 else "fewer tokens than none"
    elif tokens == room and not is_async:
        cause = "a load at once that leaves no token to compute"
    else:
        return
    label = ledger.label(name)
    yield Violation(
        Signature("connector-contract", "wrong-lookup", cause),
        f'for "{label}", which lacks {room} tokens, the connector offered {tokens}: {cause}',
        (label,),
    )


def _check_failures(ledger: Ledger, told: Reported) -> Iterator[Violation]:
    for name in told.failed:
        if name not in told.loaded:
            label = ledger.label(name)
            yield Violation(
                Signature("connector-contract", "wrong-failure", "failed, and not finished"),
                f'the connector said that the load of "{label}" failed, and not that it is over',
                (label,),
            )
    for name in (*told.failed, *told.holding_bad_blocks):
        request = ledger.latest_request.get(name)
        if request and name in told.loaded and not ledger.transfers.may_fail(request):
            yield Violation(
                Signature("connector-contract", "wrong-failure", "nothing has disturbed the load"),
                f'the load of "{request.label}" failed, though nothing was lost, late or aborted',
                (request.label,),
            )
    if told.bad_blocks and len(ledger.caches) > 1:
        yield Violation(
            Signature("connector-contract", "wrong-failure", "blocks, with several cache groups"),
            "the connector named blocks that failed to load, where only requests can be named",
        )


def _breach(ledger: Ledger, kind: str, cause: str, name: str, way: str, what: str) -> Violation:
    label = ledger.label(name)
    message = f'the connector reported the end of a {way} for "{label}", {what}'
    return Violation(Signature("connector-contract", kind, cause), message, (label,))
