"""A request's greedy logprobs, or its pooled vectors, are those of the same request run alone.

They must agree within the profile's tolerance up to the first token that differs, and that token
may differ only at a near tie. Penalties count toward a logprob. Each token is among its own
logprobs. With speculation the lone run has drafts too, so the last token is also compared with what
follows the same tokens given as one prompt.

The lone run is on the same engine, emptied, so a fault that spoils both alike is not seen. Only
eight requests are compared: those that had a hit or were preempted, and then the latest. A search
does so for each engine's first example, and for every third. Not checked: sampled children (n above
1), sessions, requests that were aborted, ended on a forced stop token or have `params` that
may change the answer, and those whose lone run breaks another invariant, which is then the
finding. Nothing is compared on a model that picks among experts in half precision.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from conformance.check import causes
from conformance.check.ledger import Ledger
from conformance.check.registry import on_snapshot
from conformance.check.requests import Call
from conformance.check.violations import Signature, Violation
from conformance.observation.events import Output
from conformance.observation.facts import RequestFacts
from conformance.observation.profile import Feature
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import PENALTY, Tokens

NEEDS = Feature.TRUE_STATE, Feature.STEADY_LOGPROBS, Feature.LOGPROBS
MOST_RUN_ALONE = 8


class Comparable(NamedTuple):
    """A request to run again alone. It needs no ledger, which the next run does away with."""

    number: int  # of its call
    facts: RequestFacts
    prompt: Tokens
    output: Output
    label: str
    cause: str
    given: int = 0  # tokens of its answer that are in the prompt


def comparable(ledger: Ledger, most: int = MOST_RUN_ALONE) -> list[Comparable]:
    requests = [
        Comparable(
            call.number,
            call.facts,
            call.prompt,
            call.outputs[0],
            call.label,
            causes.of_difference(ledger, call.requests[0]),
        )
        for call in sorted(filter(_is_comparable, ledger.calls), key=_has_resumed)[-most:]
    ]
    profile = ledger.profile
    if profile.speculates:
        answers = (each for each in requests if len(each.output.logprobs) > 1)
        requests += [
            each for each in map(_as_one_prompt, answers) if profile.admits(each.facts.prompt)
        ]
    return requests


def _as_one_prompt(request: Comparable) -> Comparable:
    *given, _ = request.output.tokens
    prompt, top = (*request.prompt, *given), request.output.logprobs[-1]
    # Logprobs come from before the penalties, so the best need not be the token that was chosen.
    last = request.output._replace(tokens=(max(top, key=top.__getitem__),), logprobs=(top,))
    facts = request.facts._replace(prompt=len(prompt), max_tokens=1, penalties=False)
    return Comparable(
        request.number, facts, prompt, last, request.label, causes.OF_DRAFTS, len(given)
    )


def _has_resumed(call: Call) -> bool:
    return any(request.first_hit or request.preemptions for request in call.requests)


def _is_comparable(call: Call) -> bool:
    facts = call.facts
    is_greedy = (
        facts.n == 1 and not facts.resumable and facts.stop_after is None and not facts.grammar
    )
    output = call.outputs.get(0)
    if facts.is_opaque:
        return False
    if output and output.vectors:
        return True
    return bool(is_greedy and output and output.logprobs and _has_own_logprobs(output))


@on_snapshot(order=100, where=lambda profile: Feature.LOGPROBS in profile.features)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for answer in ledger.last.answers:
        if (
            answer.output.logprobs
            and answer.call.facts.n == 1
            and not _has_own_logprobs(answer.output)
        ):
            (request,) = answer.call.requests
            sort = "multi-step" if ledger.profile.steps_per_decision > 1 else "step"
            yield Violation(
                Signature("output-isolation", "foreign-logprobs", f"{sort}: not for its tokens"),
                f'"{request.label}" was given logprobs that leave out the token it chose',
                (request.label,),
            )


def _has_own_logprobs(output: Output) -> bool:
    return all(token in top for token, top in zip(output.tokens, output.logprobs, strict=False))


def compare(request: Comparable, alone: Output, tolerance: float) -> Iterator[Violation]:
    together = request.output
    if request.facts.penalties:
        together, alone = _penalized(together), _penalized(alone)
    if difference := first_difference(together, alone, tolerance, request.given):
        signature = Signature("output-isolation", "differs", request.cause)
        yield Violation(signature, f'"{request.label}" {difference}', (request.label,))


def _penalized(output: Output) -> Output:
    """Logprobs come from before the penalties, so the runner-up after them is not known."""
    tops = []
    for place, (token, top) in enumerate(zip(output.tokens, output.logprobs, strict=False)):
        times = output.tokens[:place].count(token)
        tops.append({token: top[token] - PENALTY * (times + bool(times))})
    return output._replace(logprobs=tuple(tops))


def greatest_shift(together: Output, alone: Output) -> float:
    """Of a vector, or of each side's best logprob up to the first token that differs."""
    shift = max((0.0, *_vector_gaps(together, alone)))
    pairs = zip(together.tokens, together.logprobs, alone.tokens, alone.logprobs, strict=False)
    for token, top, lone_token, lone_top in pairs:
        shift = max(shift, abs(top[token] - lone_top[lone_token]))
        if token != lone_token:
            break
    return shift


def _vector_gaps(together: Output, alone: Output) -> Iterator[float]:
    return map(math.dist, together.vectors, alone.vectors)


def first_difference(
    together: Output, alone: Output, tolerance: float, given: int = 0
) -> str | None:
    when = "with the tokens before it as the prompt" if given else "when run alone"
    for position, gap in enumerate(_vector_gaps(together, alone), 1):
        if not gap <= tolerance:
            return f"has vector {position} off by {gap:.4f} from alone (tolerance {tolerance:g})"
    scores = zip(together.prompt_logprobs or (), alone.prompt_logprobs or (), strict=False)
    for position, (score, lone_score) in enumerate(scores, 1):
        if score and lone_score and not abs(score[1] - lone_score[1]) <= tolerance:
            return f"scored prompt token {position} {score[1]:.4f}, and {lone_score[1]:.4f} {when}"
    pairs = zip(together.tokens, together.logprobs, alone.tokens, alone.logprobs, strict=False)
    for position, (token, top, lone_token, lone_top) in enumerate(pairs, given + 1):
        # Each side's best logprob. Written so that a NaN is a difference.
        if not abs(top[token] - lone_top[lone_token]) <= tolerance:
            return (
                f"gave token {position} a logprob of {top[token]:.4f}, "
                f"and {lone_top[lone_token]:.4f} {when} (tolerance {tolerance:g})"
            )
        if token != lone_token:
            runner_up = sorted(lone_top.values())[-2:][0]
            if lone_top[lone_token] - runner_up <= 2 * tolerance:
                return None
            return f"chose {token} as token {position}, and {lone_token} {when}, at no tie"
    return None
