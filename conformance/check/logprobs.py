"""Whether a request's last output has the logprobs that it asked for, each in its place."""

from collections.abc import Iterator
from math import isclose

from conformance.check.requests import Call
from conformance.observation.events import Output
from conformance.observation.facts import decoded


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
    if asked.get("prompt_logprobs") is None or call.facts.n > 1 or call.facts.insets or not tokens:
        return
    start = (asked.get("prompt_logprob_start") or 0) + 1
    due = (*[None] * start, *call.prompt[start:])
    scored = tuple(each and each[0] for each in output.prompt_logprobs or ())
    if scored != due and not call.facts.prefill:
        how = (
            "too few" if len(scored) < len(due) else "too many" if scored[len(due) :] else "others"
        )
        yield (
            f"of the prompt: {how}",
            f"has {len(scored)} prompt logprobs that are not its {len(due)}",
        )
