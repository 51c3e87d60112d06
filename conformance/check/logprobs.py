"""Whether a request's last output has the logprobs that it asked for, each in its place."""

from collections.abc import Iterator
from math import isclose

from conformance.check.requests import Call
from conformance.observation.events import Output
from conformance.observation.facts import ROWS_TO_SCORE, decoded


def faults_in(call: Call, output: Output) -> Iterator[tuple[str, str]]:
    """Each one's cause, and what the request has."""
    asked, tokens, tops = decoded(call.facts.params), output.tokens, output.logprobs
    if asked.get("logprobs") is not None:
        if len(tops) != len(tokens):
            yield "not one for each token", f"has {len(tops)} logprobs for {len(tokens)} tokens"
        elif not all(token in top for token, top in zip(tokens, tops, strict=True)):
            yield "not for its tokens", "has logprobs that leave out the token it got"
        elif not isclose(
            total := sum(top[token] for token, top in zip(tokens, tops, strict=True)),
            output.total_logprob or 0.0,
            abs_tol=1e-3,
        ):
            yield "their sum", f"has logprobs that add up to {total:g}, not {output.total_logprob}"
    if call.facts.n > 1 or call.facts.insets or call.facts.prefill or not tokens:
        return
    start = (asked.get("prompt_logprob_start") or 0) + 1
    if asked.get(ROWS_TO_SCORE) and output.scored_rows != (places := len(call.prompt) - start):
        yield (
            "of chosen tokens: not one for each place",
            f"has scores at {output.scored_rows} places of its prompt, and asked for {places}",
        )
    if asked.get("prompt_logprobs") is None:
        return
    due = (*[None] * start, *call.prompt[start:])
    scored = tuple(each and each[0] for each in output.prompt_logprobs or ())
    if scored != due:
        how = (
            "too few" if len(scored) < len(due) else "too many" if scored[len(due) :] else "others"
        )
        yield (
            f"of the prompt: {how}",
            f"has {len(scored)} prompt logprobs that are not its {len(due)}",
        )
