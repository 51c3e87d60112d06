"""Over HTTP, each request gets one whole, well-formed answer, and a hang-up aborts all it began.

No request gets a 5xx, in its status or in an event of its stream, but for 501 and 503, which are
refusals, and for the 500 of a load or a grammar that the trace had fail. A request that has nothing
but a prompt that fits and a limit is not refused, nor is one that the engine has answered. Every
response ends once the engine has done its part, and at a shutdown. Once a client has its answer or
has hung up, nothing that its request began is left in the engine, its handler has returned, and the
hang-up is not taken for an error.

Each choice is there, and ends once. A stream keeps its dialect's order of events, their IDs and
their indices, and each tool call has an ID of its own. Each choice has the tokens, the text, the
logprobs and the ending that the engine gave it, with as many top logprobs as were asked for. The
usage counts and an embedding's numbers are the engine's. The engine is given the request's
priority, salt, adapter, seed, stop strings and the like, none of those that it did not send, and no
higher limit than it asked for.

A request that is sent `twice` is compared with the same request for a whole answer, if the engine
has answered both alike. So a stream adds up to the whole answer, the token-in routes come to what
one request gives, and the routes that count tokens count those that the engine gets.

Not checked: scores, embeddings that are encoded, and beams but for their ends. Nor the answers at a
shutdown, where one of them makes the server call the core once that has ended. A stream of the
Responses API need not have the logprob of a token that comes with no text. What a parser finds in
an answer is compared but for the white space around it, and only if the model said what it was told
to its end: of any other answer a stream may have said too much already.
"""

from collections.abc import Iterator

from conformance.check.ledger import Ledger
from conformance.check.registry import on_events
from conformance.check.responses import Fault, against_engine, against_whole
from conformance.check.responses.reading import Malformed, Reply, read
from conformance.check.violations import Signature, Violation
from conformance.observation.calls import ShutDown
from conformance.observation.clients import Conversed, Exchange
from conformance.observation.profile import Feature

NEEDS = (Feature.HTTP,)
_REFUSALS = (501, 503)


@on_events(order=60, where=lambda profile: Feature.HTTP in profile.features)
def check(ledger: Ledger) -> Iterator[Violation]:
    for client in ledger.last.conversed:
        # Only a client's first fault counts, since the others may follow from it.
        if found := next(_faults_of(client, type(ledger.last.op) is ShutDown), None):
            yield _violation(client, *found)


def _violation(client: Conversed, exchange: Exchange, fault: Fault) -> Violation:
    (kind, cause, detail), raised = fault, exchange.raised
    route = f"{exchange.route}{', streamed' * bool(exchange.sent.get('stream'))}"
    # Routes share most of their code, so an exception is told by its place alone.
    is_placed = kind == "server-error" and raised
    return Violation(
        Signature("response-contract", kind, cause if is_placed else f"{route}: {cause}"),
        f'"{client.id}" at {route}: {cause}{detail and f" ({detail})"}',
        (client.id,),
        detail=raised.stack if raised else "",
    )


def _faults_of(client: Conversed, is_ending: bool) -> Iterator[tuple[Exchange, Fault]]:
    reference = client.reference
    for each in (*client.exchanges, *filter(None, [reference])):
        yield from ((each, fault) for fault in _of_ending(each, client.has_hung_up, is_ending))
    if client.has_hung_up or not client.exchanges:
        return
    last = client.exchanges[-1]
    # The chunks of one stream are derendered one by one, and read together.
    chunks = [each for each in client.exchanges if each.sent.get("generate_chunk")]
    groups = [[each] for each in client.exchanges if not each.sent.get("generate_chunk")]
    replies: list[Reply] = []
    for group in filter(None, (*groups, chunks, [reference] if reference else [])):
        try:
            replies.append(read(group))
        except Malformed as error:
            yield group[-1], Fault("malformed", str(error))
            return
        if not is_ending:
            yield from ((group[-1], fault) for fault in _of_reply(group[-1], replies[-1], client))
    if reference and not is_ending:
        faults = against_whole.faults_in(client, reference, replies[-2], replies[-1])
        yield from ((last, fault) for fault in faults)


def _raised(exchange: Exchange) -> tuple[str, str]:
    raised = exchange.raised
    return (f"{raised.error} in {raised.where}", raised.message) if raised else ("", "")


def _of_ending(exchange: Exchange, has_hung_up: bool, is_ending: bool) -> Iterator[Fault]:
    raised, (error, message) = exchange.raised, _raised(exchange)
    # What pydantic raises this late is about a response, and no answer to the request.
    is_refusal = raised and raised.is_deliberate and raised.error != "ValidationError"
    # Some routes log the engine's own error as they pass it on, and their client may have left.
    is_passed_on = has_hung_up and any(each.has_raised for each in exchange.generations)
    is_accident = error and not (is_refusal or is_ending or is_passed_on)
    when = "a hang-up" if has_hung_up else "its response"
    if is_accident and not exchange.is_complete:
        yield Fault(
            "server-error", f"{'after a hang-up' if has_hung_up else 'cut off'}, {error}", message
        )
    elif not (exchange.is_complete or has_hung_up):
        if exchange.is_handled:
            yield Fault(
                "cut-off", "the response is cut off, with no word of why", f"{error}: {message}"
            )
        else:
            yield Fault("never-ended", "the engine is done, and the response does not end")
    elif any(each.is_open for each in exchange.generations):
        yield Fault("not-aborted", f"a request goes on in the engine after {when}")
    elif not exchange.is_handled:
        yield Fault("not-aborted", f"its handler goes on after {when}")


def _of_reply(exchange: Exchange, reply: Reply, client: Conversed) -> Iterator[Fault]:
    generations, (error, message) = exchange.generations, _raised(exchange)
    reasons = {sample.reason for each in generations for sample in each.samples}
    if any(each.has_failed for each in generations):
        if not reply.error:
            yield Fault("wrong-ending", "the engine failed it, and its client is not told")
        elif error.startswith("ValidationError"):
            yield Fault("server-error", f"on the engine's error, {error}", message)
    elif not reply.error:
        yield from against_engine.faults_in(exchange, reply, client.parsers)
    elif reply.error < 500:
        why = exchange.body[-300:].decode(errors="replace")
        # vLLM takes every ValueError and TypeError for the client's fault.
        if reasons and reasons.issubset(against_engine.ANSWERED):
            yield Fault("refused", f"status {reply.error} once the engine has answered", why)
        elif client.is_valid:
            yield Fault("refused", f"a valid request gets status {reply.error}", why)
    # Some routes have no other way to say that the operator aborted it.
    elif reply.error not in _REFUSALS and (error or "abort" not in reasons):
        yield Fault("server-error", error or f"status {reply.error}", message)
