"""A request's greedy logprobs are those of the same request run alone.

They must agree within the profile's tolerance up to the first token that differs, and that token
may differ only at a near tie. Each token is among its own logprobs.

The lone run is on the same engine, emptied, so a fault that spoils both alike is not seen. Only the
last eight requests are compared, and in a search only those of every third example. Not checked:
sampled children (n above 1), resumable requests, requests that were aborted or ended on a forced
stop token, and those whose lone run breaks another invariant, which is then the finding.
Nothing is compared on a model that picks among experts in half precision.
"""

from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.model.requests import Call, Request
from conformance.model.transition import Drained
from conformance.observation.events import Output
from conformance.observation.snapshot import Snapshot


def is_comparable(call: Call) -> bool:
    add = call.add
    is_greedy = add.n == 1 and not add.resumable and add.stop_after is None
    output = call.outputs.get(0)
    return bool(is_greedy and output and output.logprobs and _has_own_logprobs(output))


def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for answer in ledger.last.answers:
        if answer.call.add.n == 1 and not _has_own_logprobs(answer.output):
            (request,) = answer.call.requests
            sort = "multi-step" if ledger.profile.steps_per_decision > 1 else "step"
            yield Violation(
                Signature("output-isolation", "foreign-logprobs", f"{sort}: not for its tokens"),
                f'"{request.label}" was given logprobs that leave out the token it chose',
                (request.label,),
            )


def _has_own_logprobs(output: Output) -> bool:
    return all(token in top for token, top in zip(output.tokens, output.logprobs, strict=False))


def check_drained(ledger: Ledger, end: Drained) -> Iterator[Violation]:
    for call, alone in end.alone.items():
        if difference := first_difference(call.outputs[0], alone, ledger.profile.tolerance):
            (request,) = call.requests
            yield Violation(
                Signature("output-isolation", "differs", _history(ledger, request)),
                f'"{call.label}" {difference}',
                (request.label,),
            )


def _history(ledger: Ledger, request: Request) -> str:
    """No probe sees which function spoiled a state, so the cause is what the request met."""
    if request.preemptions:
        met = "preemption"
    else:
        met = "chunked prefill" if ledger.profile.chunks_prompts else "a shared batch"
    return f"multi-step, {met}" if ledger.profile.steps_per_decision > 1 else met


def greatest_shift(together: Output, alone: Output) -> float:
    """Of each side's best logprob, up to the first token that differs."""
    shift = 0.0
    pairs = zip(together.tokens, together.logprobs, alone.tokens, alone.logprobs, strict=False)
    for token, top, lone_token, lone_top in pairs:
        shift = max(shift, abs(top[token] - lone_top[lone_token]))
        if token != lone_token:
            break
    return shift


def first_difference(together: Output, alone: Output, tolerance: float) -> str | None:
    pairs = zip(together.tokens, together.logprobs, alone.tokens, alone.logprobs, strict=False)
    for position, (token, top, lone_token, lone_top) in enumerate(pairs, 1):
        # Each side's best logprob. Written so that a NaN is a difference.
        if not abs(top[token] - lone_top[lone_token]) <= tolerance:
            return (
                f"gave token {position} a logprob of {top[token]:.4f}, "
                f"and {lone_top[lone_token]:.4f} when run alone (tolerance {tolerance:g})"
            )
        if token != lone_token:
            runner_up = min(lone_top.values())
            if lone_top[lone_token] - runner_up <= 2 * tolerance:
                return None
            return f"chose {token} as token {position}, and {lone_token} when run alone, at no tie"
    return None
