"""Hold a response against its request, and against what the engine was given and gave."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from conformance.check.responses import Fault, is_parsed, unequal
from conformance.check.responses.reading import Reply
from conformance.observation.clients import EVENTS, PASSED_ON, Exchange, Generation, Parsers, Sample

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
ANSWERED = ("stop", "length")
Sent = Mapping[str, Any]


def faults_in(exchange: Exchange, reply: Reply, parsers: Parsers) -> Iterator[Fault]:
    generations = exchange.generations
    sent = {**exchange.sent, **exchange.sent.get("sampling_params", {})}
    for generation in generations:
        yield from _of_request(sent, generation)
    if (
        any(len(said.get("calls", ())) > 1 for said in reply.choices.values())
        and sent.get("parallel_tool_calls") is False
    ):
        yield Fault("wrong-answer", "it has several calls, and one was allowed")
    if not (reply.has_items or all(said["finish_reason"] for said in reply.choices.values())):
        yield Fault("wrong-ending", "a choice never ends")
    if not generations or sent.get("use_beam_search"):
        return
    for generation in generations:
        yield from _of_sampling(sent, generation)
    samples = [sample for each in generations for sample in each.samples]
    prompts = [each.prompt for each in generations for _ in each.samples]
    if reply.choices or exchange.media_type == EVENTS:
        cause, due = "its choices are not the engine's", list(range(len(samples)))
        yield from unequal("wrong-ending", cause, sorted(reply.choices), due)
        for number in reply.choices.keys() & due:
            said, sample = reply.choices[number], samples[number]
            yield from _of_ending(said, sample, reply.has_items)
            if "/responses" not in exchange.route and not said.get("calls"):
                yield from _of_stop(said, sample, reply.has_items)
            if is_parsed(exchange, parsers):
                continue
            sample = (
                sample._replace(tokens=(), text="", logprobs=()) if _is_echo_alone(sent) else sample
            )
            yield from _of_content(sent, said, sample)
            # A stream of items has no event for a token that has no text.
            if (
                sent.get("logprobs") is not False
                and sent.get("logprobs") is not None
                and not reply.has_items
            ):
                yield from _of_logprobs(sent, said, sample, len(prompts[number]))
    elif reply.indices is not None and ("input" in sent or "label_token_ids" in sent):
        due = list(range(len(generations)))
        yield from unequal("wrong-answer", "its results are not its inputs'", reply.indices, due)
        for number, vector in reply.vectors.items():
            cause, right = "an embedding is not the engine's", samples[number].vector
            yield from unequal("wrong-answer", cause, vector, right or vector)
    yield from _of_usage(sent, reply, generations, samples)


def _of_request(sent: Sent, generation: Generation) -> Iterator[Fault]:
    given = generation.fields
    for name in filter(sent.get, ("priority", "cache_salt")):
        yield from unequal("not-passed-on", name, given[name], sent[name])
    adapter = sent["model"] if str(sent.get("model")).startswith("adapter") else None
    yield from unequal("not-passed-on", "the adapter", given["model"], adapter)
    for limit in filter(None, map(sent.get, _LIMITS)):
        most = max(limit, given.get("max_tokens", 0))
        yield from unequal("not-passed-on", "the limit", most, limit)


def _of_sampling(sent: Sent, generation: Generation) -> Iterator[Fault]:
    """What was not sent is not given either, as it would be if another request's were kept."""
    asked = {"stop": sent.get("stop_sequences"), **sent}
    for name in filter(generation.fields.__contains__, PASSED_ON):
        given, right = generation.fields[name], asked.get(name)
        right = [right] if right and isinstance(right, str) else right
        if isinstance(given, list) and isinstance(right, list):
            given, right = set(given), set(right)
        if (name, right) != ("seed", -1):
            yield from unequal("not-passed-on", name, given or None, right or None)


def _is_echo_alone(sent: Sent) -> bool:
    return bool(sent.get("echo")) and sent.get("max_tokens") == 0


def _of_ending(said: Sent, sample: Sample, has_items: bool) -> Iterator[Fault]:
    reason = said["finish_reason"]
    ends_in_calls = said.get("calls") and (sample.reason, reason) == ("stop", "tool_calls")
    # Those dialects have no word for the engine's other reasons.
    is_unsayable = has_items and sample.reason not in ANSWERED
    if reason != sample.reason and not (ends_in_calls or is_unsayable):
        yield Fault("wrong-ending", f"{reason} where the engine gave {sample.reason}")


def _of_stop(said: Sent, sample: Sample, names_only_strings: bool) -> Iterator[Fault]:
    right = None if names_only_strings and isinstance(sample.stopped_at, int) else sample.stopped_at
    yield from unequal("wrong-ending", "not what the engine stopped at", said["stop_reason"], right)


def _of_content(sent: Sent, said: Sent, sample: Sample) -> Iterator[Fault]:
    if "token_ids" in said or sent.get("return_token_ids"):
        tokens = tuple(said.get("token_ids", ()))
        yield from unequal("wrong-answer", "its tokens are not the engine's", tokens, sample.tokens)
    if "text" in said:
        echoed = len(said["text"]) - len(sample.text) if sent.get("echo") else 0
        text = said["text"][echoed:]
        yield from unequal("wrong-answer", "its text is not the engine's", text, sample.text)
    if "usage" in said:
        cause = "a choice's running count of tokens"
        yield from unequal("wrong-usage", cause, said["usage"], len(sample.tokens))


def _of_logprobs(sent: Sent, said: Sent, sample: Sample, prompt: int) -> Iterator[Fault]:
    given = said["logprobs"]
    if "content" in given:
        values = [each.get("logprob") for each in given["content"]]
        tops = [each.get("top_logprobs", ()) for each in given["content"]]
    else:
        values, tops = given.get("token_logprobs", []), given.get("top_logprobs", [])
        if len(set(map(len, given.values()))) > 1:
            yield Fault("wrong-answer", "its lists of logprobs differ in length")
    is_echoed = "prompt" in sent and len(said.get("text", "")) > len(sample.text)
    due = prompt * is_echoed + len(sample.tokens)
    yield from unequal("wrong-answer", "it has not one logprob for each token", len(values), due)
    first, asked = (
        due - len(sample.tokens),
        sent.get("top_logprobs" if "messages" in sent else "logprobs"),
    )
    for value, top, (right, scored) in zip(
        values[first:], tops[first:], sample.logprobs, strict=False
    ):
        yield from unequal(
            "wrong-answer", "a logprob is not the engine's", value, max(right, _LEAST_LOGPROB)
        )
        most = scored if asked == -1 or sent.get("logprob_token_ids") else (asked or 0) + 1
        # A completion names tokens by their text, which several may share.
        least = min(scored if asked == -1 else asked or 0, scored if "content" in given else 1)
        if not least <= len(top or ()) <= most:
            yield Fault(
                "wrong-answer",
                "it has not as many top logprobs as were asked for",
                f"{len(top or ())} for {asked}",
            )


def _of_usage(
    sent: Sent, reply: Reply, generations: Sequence[Generation], samples: Sequence[Sample]
) -> Iterator[Fault]:
    if (sent.get("stream_options") or {}).get("include_usage") and not reply.usage:
        yield Fault("wrong-usage", "the stream has none")
    prompt = sum(len(each.prompt) for each in generations)
    completion = 0 if _is_echo_alone(sent) else sum(len(each.tokens) for each in samples)
    rights = {"prompt": prompt, "completion": completion, "total": prompt + completion}
    if all(each.reason in ANSWERED for each in samples):
        rights |= {
            k: sum(each.cache.get(k, 0) for each in generations) for k in ("cached", "written")
        }
    for name in (name for name in rights if name in reply.usage):
        yield from unequal("wrong-usage", f"{name} tokens", reply.usage[name], rights[name])
    if reply.usage.get("reasoning", 0) > completion:
        yield Fault("wrong-usage", "more reasoning tokens than tokens")
