"""Over HTTP, each request gets one whole, well-formed answer, and a hang-up aborts all it began.

No request gets a 5xx, in its status or in an event of its stream, but for 501 and 503, which are
refusals, and for the 500 of a load or a grammar that the trace had fail. A request that has nothing
but a prompt that fits and a limit is not refused. Every response ends once the engine has done its
part, and at a shutdown. Once a client has its answer or has hung up, nothing that its request began
is left in the engine, its handler has returned, and the hang-up is not taken for an error.

Each choice is there, and ends once. A stream keeps its dialect's order of events. Each choice has
the tokens, the text and the reason that the engine gave it, with a logprob for each token where
those were asked for, and the usage counts are the engine's. The engine is given the request's
priority, salt and adapter, and no higher limit than it asked for.

A request that is sent `twice` is compared with the same request for a whole answer, if the engine
has answered both alike. So a stream adds up to the whole answer, the token-in routes come to what
one request gives, and the routes that count tokens count those that the engine gets.

Not checked: the numbers in a score or an embedding, and beams but for their ends. What a parser
finds in an answer is compared but for the white space around it, and only if the model said what
it was told to its end: of any other answer a stream may have said too much already.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from conformance.check import replies
from conformance.check.ledger import Ledger
from conformance.check.registry import on_events
from conformance.check.replies import Malformed, Reply
from conformance.check.violations import Signature, Violation
from conformance.observation.calls import ShutDown
from conformance.observation.clients import EVENTS, Conversed, Exchange, Generation, Sample
from conformance.observation.profile import Feature
from conformance.observation.tokens import told_in

NEEDS = (Feature.HTTP,)
_REFUSALS = (501, 503)
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PARSED = ("text", "reasoning", "calls")
Fault = tuple[str, str, str]  # its kind, its cause, and what to add to that in a message


@on_events(order=60, where=lambda profile: Feature.HTTP in profile.features)
def check(ledger: Ledger) -> Iterator[Violation]:
    is_ending = type(ledger.last.op) is ShutDown
    for client in ledger.last.conversed:
        for exchange, (kind, cause, what) in _faults_of(client, is_ending):
            route = f"{exchange.route}{', streamed' * bool(exchange.sent.get('stream'))}"
            # Routes share most of their code, so an exception is told by its place alone.
            is_placed = kind == "server-error" and exchange.raised
            yield Violation(
                Signature("response-contract", kind, cause if is_placed else f"{route}: {cause}"),
                f'"{client.id}" at {route}: {cause}{what and f" ({what})"}',
                (client.id,),
                detail=exchange.raised.stack if exchange.raised else "",
            )
            break


def _faults_of(client: Conversed, is_ending: bool) -> Iterator[tuple[Exchange, Fault]]:
    """Only the first counts, since the others may follow from it."""
    every = (*client.exchanges, *filter(None, [client.reference]))
    # The other may be the one that is late.
    for each in sorted(every, key=lambda exchange: exchange.is_complete):
        yield from ((each, fault) for fault in _of_ending(each, client.has_hung_up, is_ending))
    if client.has_hung_up or not client.exchanges:
        return
    last = client.exchanges[-1]
    chunks = [each for each in client.exchanges if each.route == last.route]
    groups = [*([each] for each in every if each.route != last.route or each is client.reference)]
    read: dict[int, Reply] = {}
    for group in (*groups, chunks):
        each = group[-1]
        try:
            read[id(each)] = reply = replies.read(group)
        except Malformed as error:
            yield each, ("malformed", str(error), "")
            return
        if not is_ending:
            yield from ((each, fault) for fault in _of_reply(each, reply, client))
    if client.reference and not is_ending:
        pair = read[id(last)], read[id(client.reference)]
        yield from ((last, fault) for fault in _of_difference(client, *pair))


def _raised(exchange: Exchange) -> tuple[str, str]:
    raised = exchange.raised
    return (f"{raised.error} in {raised.where}", raised.message) if raised else ("", "")


def _of_ending(exchange: Exchange, has_hung_up: bool, is_ending: bool) -> Iterator[Fault]:
    when, (error, message) = "a hang-up" if has_hung_up else "its response", _raised(exchange)
    raised = exchange.raised
    # What pydantic raises this late is about a response, and no answer to the request.
    is_refusal = is_ending or (
        raised and raised.is_deliberate and raised.error != "ValidationError"
    )
    if not (exchange.is_complete or has_hung_up):
        if not exchange.is_handled:
            yield "never-ended", "the engine is done, and the response does not end", ""
        elif is_refusal or not error:
            yield "cut-off", "the response is cut off, with no word of why", f"{error}: {message}"
        else:
            yield "server-error", f"cut off, {error}", message
    elif has_hung_up and error and not (exchange.is_complete or is_refusal):
        yield "server-error", f"after a hang-up, {error}", message
    elif any(each.is_open for each in exchange.generations):
        yield "not-aborted", f"a request goes on in the engine after {when}", ""
    elif not exchange.is_handled:
        yield "not-aborted", f"its handler goes on after {when}", ""


def _of_reply(exchange: Exchange, reply: Reply, client: Conversed) -> Iterator[Fault]:
    generations, sent = exchange.generations, exchange.sent
    has_failed = any(each.has_failed for each in generations)
    if reply.error:
        error, message = _raised(exchange)
        # Some routes have no other way to say that the operator aborted it.
        reasons = {sample.reason for each in generations for sample in each.samples}
        is_excused = has_failed or ("abort" in reasons and not error)
        if reply.error >= 500 and reply.error not in _REFUSALS and not is_excused:
            yield "server-error", error or f"status {reply.error}", message
        elif reply.error < 500 and client.is_valid and not has_failed:
            yield (
                "refused",
                f"a valid request gets status {reply.error}",
                exchange.body[:300].decode(errors="replace"),
            )
        return
    if has_failed:
        yield "wrong-ending", "the engine failed it, and its client is not told", ""
        return
    for generation in generations:
        yield from _of_request(sent | sent.get("sampling_params", {}), generation)
    if not reply.has_items and any(not said["finish_reason"] for said in reply.choices.values()):
        yield "wrong-ending", "a choice never ends", ""
    if not generations or sent.get("use_beam_search"):
        return
    samples = [sample for each in generations for sample in each.samples]
    if reply.choices or exchange.media_type == EVENTS:
        if sorted(reply.choices) != list(range(len(samples))):
            yield (
                "wrong-ending",
                "its choices are not the engine's",
                f"{len(reply.choices)} of {len(samples)}",
            )
            return
        for number, sample in enumerate(samples):
            yield from _of_choice(sent, reply, reply.choices[number], sample, client.is_parsed)
    yield from _of_usage(sent, reply, generations, samples)


def _of_request(sent: Any, generation: Generation) -> Iterator[Fault]:
    given = generation.fields
    for name in ("priority", "cache_salt"):
        if sent.get(name) and sent[name] != given[name]:
            yield "not-passed-on", name, f"{given[name]} for {sent[name]}"
    if given["model"] != sent.get("model") and str(sent.get("model")).startswith("adapter"):
        yield "not-passed-on", "the adapter", ""
    for limit in filter(None, map(sent.get, _LIMITS)):
        if given.get("max_tokens", 0) > limit:
            yield "not-passed-on", "the limit", f"{given['max_tokens']} for {limit}"


def _is_echo_alone(sent: Any) -> bool:
    return bool(sent.get("echo")) and sent.get("max_tokens") == 0


def _of_choice(
    sent: Any, reply: Reply, said: Any, sample: Sample, is_parsed: bool
) -> Iterator[Fault]:
    reason, has_calls = said["finish_reason"], bool(said.get("calls"))
    rights = {sample.reason, "tool_calls" if has_calls and sample.reason == "stop" else None}
    # Those dialects have no word for the engine's other reasons.
    if reason not in rights and (sample.reason in ("stop", "length") or not reply.has_items):
        yield "wrong-ending", f"{reason} where the engine gave {sample.reason}", ""
    if _is_echo_alone(sent):
        return
    if tuple(said.get("token_ids", sample.tokens)) != sample.tokens:
        yield (
            "wrong-answer",
            "its tokens are not the engine's",
            f"{said['token_ids']} for {list(sample.tokens)}",
        )
    is_plain = not (is_parsed or sent.get("tools") or sent.get("output_mode"))
    if is_plain and "text" in said:
        text = (
            said["text"][len(said["text"]) - len(sample.text) :]
            if sent.get("echo")
            else said["text"]
        )
        if text != sample.text:
            yield "wrong-answer", "its text is not the engine's", f"{text!r} for {sample.text!r}"
    scored = said["logprobs"].get("content", said["logprobs"].get("tokens"))
    if scored and is_plain and not sent.get("echo") and len(scored) != len(sample.tokens):
        yield (
            "wrong-answer",
            "it has not one logprob for each token",
            f"{len(scored)} for {len(sample.tokens)}",
        )


def _of_usage(
    sent: Any, reply: Reply, generations: Sequence[Generation], samples: Sequence[Sample]
) -> Iterator[Fault]:
    prompt = sum(len(each.prompt) for each in generations)
    completion = 0 if _is_echo_alone(sent) else sum(len(each.tokens) for each in samples)
    rights = {"prompt": prompt, "completion": completion, "total": prompt + completion}
    if all(each.reason in ("stop", "length") for each in samples):
        rights["cached"] = sum(each.cached or 0 for each in generations)
    for name, right in rights.items():
        if reply.usage.get(name, right) != right:
            yield "wrong-usage", f"{name} tokens", f"{reply.usage[name]} for {right}"
    if reply.usage.get("reasoning", 0) > completion:
        yield "wrong-usage", "more reasoning tokens than tokens", ""


def _of_difference(client: Conversed, reply: Reply, whole: Reply) -> Iterator[Fault]:
    assert client.reference
    own = [each for exchange in client.exchanges for each in exchange.generations]
    theirs, first = client.reference.generations, client.exchanges[0]
    if reply.error or whole.error or not theirs:
        return
    if not own:
        given = json.loads(first.body)
        if (count := given.get("count", given.get("input_tokens"))) != len(theirs[0].prompt):
            yield "differs", "its count is not the prompt's", f"{count} for {len(theirs[0].prompt)}"
        return
    if len(client.exchanges) > 1 and own[0].prompt != theirs[0].prompt:
        yield "differs", f"{first.route} gives another prompt", ""
    if [each.samples for each in own] != [each.samples for each in theirs]:
        return
    is_derendered = client.exchanges[-1].route.endswith("derender")
    if is_derendered and "prompt" in first.sent and first.sent.get("echo"):
        return  # vLLM documents which fields a completion's derendering reads
    has_text = is_derendered or len(client.exchanges) == 1
    samples = [sample for each in own for sample in each.samples]
    for number, said in reply.choices.items() if has_text else ():
        other = whole.choices.get(number, {})
        is_as_told = number < len(samples) and list(samples[number].tokens) == told_in(
            own[0].prompt
        )
        is_parsed = client.is_parsed or first.sent.get("tools")
        for key in sorted(said.keys() & other.keys()):
            ours, right = said[key] or None, other[key] or None
            if is_parsed and not is_as_told:
                continue
            if is_parsed and key in _PARSED[:2]:
                ours, right = (ours or "").strip(), (right or "").strip()
            if ours != right:
                yield (
                    "differs",
                    f"{_part(key, ours, right)} not as in the whole answer",
                    f"{ours!r:.200} for {right!r:.200}",
                )
    is_as_told = all(list(each.tokens) == told_in(own[0].prompt) for each in samples)
    for name in ("prompt", "completion", *["reasoning"] * is_as_told) if has_text else ():
        if reply.usage.get(name, whole.usage.get(name)) != whole.usage.get(
            name, reply.usage.get(name)
        ):
            yield (
                "differs",
                f"{name} tokens not as in the whole answer",
                f"{reply.usage[name]} for {whole.usage[name]}",
            )


def _part(key: str, ours: Any, right: Any) -> str:
    if isinstance(ours, dict) and isinstance(right, dict):
        return f"{key}.{min(name for name in {*ours, *right} if ours.get(name) != right.get(name))}"
    return key
