"""A request's outputs end once, for the right reason and at the right length, and it is forgotten.

Outputs only ever grow, by tokens that the worker sampled for that request, and come as those are
sampled. On `sim` a token follows from those before it, so each one that a client gets is checked.
It is a warning if a delta, other than the first and the last, is shorter than `stream_interval`.
Deltas are joined first, and a request that asked for only a final output gets no other. The last
output echoes the prompt. Each input of a session has its own limit, and one that would not fit the
model gets an empty answer. Once its input has ended, it ends with the last answer, or at once if
that has been given. A client that reads a session late gets each answer apart. An abort ends the
request in the scheduler, and after it comes at most one output, with reason abort. A pause that
aborts ends every request, and tells each client. A stop string ends its request in the scheduler
too. Each token obeys its grammar, and a grammar that fails to compile ends its request with an
error, as a failed load may where that is the policy. A pooling request gets one output, with one
vector or one for each token of its prompt, and on `sim` each is checked. Logprobs that were
asked for are there, one for each token, and add up to their total. After the drain no table in the
front end, core or worker keeps an ended request. Tables are found by walking the engine's objects.
Nor is the drain's fresh request refused, as it would be if ended ones counted against a limit.

Not checked: tables keyed by anything but a request's ID, such as V0's sequence numbers; which
tokens V0 sampled, and when; and the exact length of a request that runs into the model's length,
which releases count differently by one. A request with `params` that may change its answer is held
only to its limit, and to tokens that were sampled for it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

from conformance.check import logprobs
from conformance.check.ledger import Ledger
from conformance.check.registry import on_snapshot, when_over
from conformance.check.requests import Call, Phase
from conformance.check.transition import Answer, Over
from conformance.check.violations import Signature, Violation
from conformance.observation.calls import AbortRequests
from conformance.observation.events import Received
from conformance.observation.facts import DELTA, FINAL, decoded
from conformance.observation.profile import Feature
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import STOP_TOKEN, MadeUpTokens, grammatical

REFUSED_AT_REST = Violation(
    Signature("request-records", "kept", "so that a request is refused at rest"),
    "with every request ended, a fresh one of one token is refused",
)


@on_snapshot(order=30)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    last = ledger.last
    call = last.call
    for each in (call, *last.aborted) if call else last.aborted:
        if each.aborted and any(r.phase is not Phase.ENDED for r in each.requests):
            sort = "hang-up" if type(last.op) is AbortRequests and last.op.hang_up else last.sort
            sort = "hang-up in an add" if sort == "add" else sort
            cause = f"{sort}{' with n above 1' if each.facts.n > 1 else ''}: still in the scheduler"
            yield _violation("abort-ignored", cause, each, "was aborted, but goes on running")
    is_over = call and call.input_has_ended and call.endings
    if call and is_over and any(r.phase is Phase.AWAITING for r in call.requests):
        cause = "end of input: still in the scheduler"
        yield _violation("never-ended", cause, call, "has no more input, but still awaits it")
    for request in last.ended:
        owner = request.call
        # An input that does not fit leaves a session idle, and vLLM ends an idle one by an abort.
        is_idle = owner.input_has_ended and owner.context >= ledger.profile.max_model_len
        is_by_front = owner.facts.stops_on_string or owner.grammar_has_failed
        is_due = is_idle or owner.is_dismissed or is_by_front
        if request.ended_by == "abort" and owner.is_open and not is_due:
            cause = "aborted by the engine"
            yield _violation("wrong-ending", cause, owner, "was aborted, but not by us")
    for request in last.dismissed:
        if request.phase is not Phase.ENDED:
            cause = "abort of all: still in the scheduler"
            yield _violation("abort-ignored", cause, request.call, "goes on running")
        elif request.call.is_open and (request.call.reads or request.call.facts.resumable):
            who = "session" if request.call.facts.resumable else "plain request"
            what = "was aborted by a pause, and its client was not told"
            yield _violation("never-ended", f"abort of all: {who}", request.call, what)
    for received in last.received:
        yield from _check_received(ledger.latest_call[received.id], received)
    for output in last.strays:
        yield Violation(
            Signature("request-records", "stray-output", "an ID that was never added"),
            f'an output came for "{output.id}", which was never added',
        )
    for answer in last.answers:
        yield from _check_answer(ledger, answer)


def _check_received(call: Call, received: Received) -> Iterator[Violation]:
    if given := call.outputs.get(0):
        answers, cause = call.answered + given.finished, "session that is read late"
        if received.answers != answers:
            what = f"had {answers} answers, which its client read as {received.answers}"
            yield _violation("merged-answers", cause, call, what)
        # Cumulative outputs share a list, which may have grown since the last was given.
        elif received.tokens[: len(given.tokens)] != given.tokens:
            yield _violation("rewritten", cause, call, "was read with other tokens than it had")


def _check_answer(ledger: Ledger, answer: Answer) -> Iterator[Violation]:
    call, output = answer.call, answer.output
    if not answer.was_open:
        # A final output has every child, and some may have ended before the abort.
        is_last_word = output.reason == "abort" or (
            call.facts.outputs == FINAL and call.facts.n > 1
        )
        if not (call.aborted and is_last_word and call.endings <= 1):
            sort = "abort" if call.aborted else "finish"
            yield _violation("late-output", f"after {sort}", call, f"got output after its {sort}")
        return
    if call.may_end_in_error and output.reason == "error":
        return
    # A pooling output has no reason, and its error is to have no vectors.
    is_empty = ledger.profile.pools and not (output.vectors or call.is_dismissed)
    if not call.requests and (output.reason == "error" or (is_empty and not call.may_end_in_error)):
        what = "is valid, and ended with an error before the scheduler had it"
        yield _violation("wrong-ending", "an error on arrival", call, what)
        return
    if ledger.profile.pools:
        yield from _check_vectors(ledger, answer)
        return
    if call.facts.outputs == FINAL and not output.reason:
        yield _violation("early-output", "before the final one", call, "got output before its end")
    is_cut_short = call.is_dismissed and output.reason == "abort"
    is_last_due = is_cut_short or answer.is_to_last_input
    if call.input_has_ended and output.reason and output.finished != is_last_due:
        if output.finished:
            cause = "end of input: an input is left unanswered"
            yield _violation("wrong-ending", cause, call, "ended before its last input")
        else:
            cause = "end of input: the last answer does not end it"
            yield _violation("never-ended", cause, call, "did not end with its last answer")
    if output.tokens[: len(answer.earlier)] != answer.earlier:
        yield _violation("rewritten", "earlier tokens changed", call, "had its output changed")
    for request in call.requests:
        if request.ended_by == "ignored":
            return
    if call.grammar_has_failed and not is_cut_short:
        if (output.reason, output.tokens) != ("error", ()):
            what = f"has a grammar that failed, and got reason {output.reason} and not an error"
            yield _violation("wrong-ending", "grammar: failed, and no error", call, what)
        return
    if call.facts.stops_on_string and output.reason and call.requests[output.child].is_runnable:
        cause = "stop string: still in the scheduler"
        yield _violation("never-ended", cause, call, "met its stop string, and goes on running")
    yield from _check_content(ledger, answer)
    length, facts = len(output.tokens) - answer.answered_tokens, answer.asked
    if facts.params:
        for cause, what in logprobs.faults_in(call, output) if output.reason else ():
            yield _violation("wrong-logprobs", cause, call, what)
        if facts.is_opaque:
            if length > facts.max_tokens:
                what = f"has {length} tokens, and its limit is {facts.max_tokens}"
                yield _violation("wrong-ending", "length: too long", call, what)
            return
    room = ledger.profile.max_model_len - answer.context
    wanted = min(facts.stop_after or facts.max_tokens, facts.max_tokens)
    if output.reason is None and not output.finished and length < wanted and length <= room:
        yield from _check_tokens(ledger, answer)
        return
    endings = {(wanted, "stop" if facts.stops_at else "length")} if wanted <= room + 1 else set()
    endings |= {(max(limit, 0), "length") for limit in (room, room + 1) if limit < wanted}
    if facts.stops_on_string and wanted <= room + 1 and not ledger.profile.trims_at_stop_string:
        # The front end takes a step's tokens together, and only then looks for the string.
        most = min(wanted + ledger.profile.lookahead, facts.max_tokens, room + 1)
        endings |= {(more, "stop") for more in range(wanted, most + 1)}
    if output.reason is None:
        is_right = length < max(endings)[0] and not output.finished
    elif is_cut_short or (facts.may_stop and output.reason == "stop"):
        is_right = length <= max(endings)[0]
    else:
        is_right = (length, output.reason) in endings
    if is_right:
        yield from _check_tokens(ledger, answer)
    else:
        due, reason = min(endings)
        how = "too long" if length > due else "too short" if length < due else "wrong reason"
        yield _violation(
            "wrong-ending",
            f"{reason}: {how}{', after a new limit' * (facts != call.facts)}",
            call,
            f"has {length} tokens and reason {output.reason}, "
            f"but should end after {due} with reason {reason}",
        )


def _check_vectors(ledger: Ledger, answer: Answer) -> Iterator[Violation]:
    call, vectors = answer.call, answer.output.vectors
    if (call.is_dismissed or call.may_end_in_error) and not vectors:
        return
    yield from _check_content(ledger, answer)
    if call.facts.is_opaque:
        return
    due = call.prompt if call.facts.per_token else (MadeUpTokens(0, call.prompt).following(),)
    if len(vectors) != len(due) or not answer.output.finished:
        cause = f"pooling: too {'many' if len(vectors) > len(due) else 'few'} vectors"
        yield _violation("wrong-vectors", cause, call, f"has {len(vectors)} of {len(due)} vectors")
    elif ledger.profile.makes_up_tokens and vectors != tuple(zip(due)):
        yield _violation("wrong-vectors", "pooling: not its vector", call, "got another's vector")


def _check_tokens(ledger: Ledger, answer: Answer) -> Iterator[Violation]:
    call, output, asked = answer.call, answer.output, answer.asked
    start = answer.answered_tokens
    for place in range(len(answer.earlier), len(output.tokens)) if asked.grammar else ():
        if (given := output.tokens[place]) != grammatical(given, place):
            what = f"got {given} as token {place + 1} of its answer, which its grammar forbids"
            yield _violation("wrong-token", "grammar: a token that it forbids", call, what)
            return
    for place, due in enumerate(answer.made_up, max(len(answer.earlier), start)):
        number, given = place - start + 1, output.tokens[place]
        if asked.stops_on_string or (number == asked.stop_after and asked.stops_at):
            due = STOP_TOKEN if Feature.LATE_STOP in ledger.profile.features else due
        if given != due:
            who = "session" if start else "plain request"
            is_again = number > 1 and given == output.tokens[place - 1]
            how = "the one before, again" if is_again else "not the one that follows"
            what = f"got {given} as token {number} of its answer, where {due} follows"
            yield _violation("wrong-token", f"{who}: {how}", call, what)
            return


def _check_content(ledger: Ledger, answer: Answer) -> Iterator[Violation]:
    call, output, profile = answer.call, answer.output, ledger.profile
    if interval := profile.stream_interval:
        if call.facts.params:
            interval = max(interval, decoded(call.facts.params).get("stream_interval") or 0)
        new = len(output.tokens) - len(answer.earlier)
        if not answer.was_sampled:
            what = "was given a token that the worker did not sample for it"
            yield _violation("foreign-token", "not among those sampled", call, what)
        at_once = max(ledger.last.samplings, 1) * (1 + profile.lookahead)
        if new >= interval + at_once and not call.has_lagged:
            what = f"got no output until {new} tokens had been sampled"
            yield _violation("withheld", "tokens came later than their step", call, what)
        is_paced = call.facts.outputs == DELTA and answer.earlier and not call.facts.resumable
        if is_paced and 0 < new < interval and not output.reason:
            what = f"got a delta of {new} tokens, and stream_interval is {interval}"
            early = _violation("early-output", "before the stream interval is full", call, what)
            yield replace(early, severity="warning")
    if output.prompt is not None:
        # A session's output may already echo the input that is next in line.
        lengths = list(accumulate(call.inputs))[max(0, answer.answered - output.finished) :]
        echo = output.prompt[: call.context] if call.is_shortened else output.prompt
        if len(echo) not in lengths or echo != (call.prompt + call.appended)[: len(echo)]:
            cause = "session" if call.facts.resumable else "plain request"
            yield _violation("wrong-prompt", cause, call, "has an output with another prompt")


@when_over()
def check_over(ledger: Ledger, over: Over) -> Iterator[Violation]:
    for call in over.calls:
        if call.is_open:
            sort = "ignored" if any(r.ended_by == "ignored" for r in call.requests) else "finish"
            yield _violation("never-ended", f"{sort}: no last output", call, "got no last output")
    yield from kept_in(over.tables, ledger.label)


def kept_in(
    tables: Mapping[str, Iterable[str]], label: Callable[[str], str]
) -> Iterator[Violation]:
    for table, names in sorted(tables.items()):
        labels = tuple(map(label, names))
        yield Violation(
            Signature("request-records", "kept", f"in {table}"),
            f'{table} still holds "{labels[0]}", which has ended',
            labels,
        )


def _violation(kind: str, cause: str, call: Call, what: str) -> Violation:
    labels = tuple(request.label for request in call.requests)
    return Violation(Signature("request-records", kind, cause), f'"{call.label}" {what}', labels)
