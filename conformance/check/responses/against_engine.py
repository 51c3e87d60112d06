"""Hold a response against its request, and against what the engine was given and gave."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from conformance.check.responses import Fault, is_parsed, unequal
from conformance.check.responses.reading import Reply
from conformance.observation.clients import EVENTS, Exchange, Generation, Sample

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ANSWERED = ("stop", "length")
Sent = Mapping[str, Any]


def faults_in(exchange: Exchange, reply: Reply, has_reasoning_parser: bool) -> Iterator[Fault]:
    generations = exchange.generations
    sent = {**exchange.sent, **exchange.sent.get("sampling_params", {})}
    for generation in generations:
        yield from _of_request(sent, generation)
    if not (reply.has_items or all(said["finish_reason"] for said in reply.choices.values())):
        yield Fault("wrong-ending", "a choice never ends")
    if not generations or sent.get("use_beam_search"):
        return
    samples = [sample for each in generations for sample in each.samples]
    if reply.choices or exchange.media_type == EVENTS:
        cause, due = "its choices are not the engine's", list(range(len(samples)))
        yield from unequal("wrong-ending", cause, sorted(reply.choices), due)
        for number in reply.choices.keys() & due:
            said, sample = reply.choices[number], samples[number]
            yield from _of_ending(said, sample, reply.has_items)
            if not (_is_echo_alone(sent) or is_parsed(sent, has_reasoning_parser)):
                yield from _of_content(sent, said, sample, reply.has_items)
    elif reply.indices is not None and ("input" in sent or "items" in sent):
        due = list(range(len(generations)))
        yield from unequal("wrong-answer", "its results are not its inputs'", reply.indices, due)
    yield from _of_usage(sent, reply, generations, samples)


def _of_request(sent: Sent, generation: Generation) -> Iterator[Fault]:
    given = generation.fields
    for name in filter(sent.get, ("priority", "cache_salt")):
        yield from unequal("not-passed-on", name, given[name], sent[name])
    if str(sent.get("model")).startswith("adapter"):
        yield from unequal("not-passed-on", "the adapter", given["model"], sent["model"])
    for limit in filter(None, map(sent.get, _LIMITS)):
        most = max(limit, given.get("max_tokens", 0))
        yield from unequal("not-passed-on", "the limit", most, limit)


def _is_echo_alone(sent: Sent) -> bool:
    return bool(sent.get("echo")) and sent.get("max_tokens") == 0


def _of_ending(said: Sent, sample: Sample, has_items: bool) -> Iterator[Fault]:
    reason = said["finish_reason"]
    ends_in_calls = said.get("calls") and (sample.reason, reason) == ("stop", "tool_calls")
    # Those dialects have no word for the engine's other reasons.
    is_unsayable = has_items and sample.reason not in _ANSWERED
    if reason != sample.reason and not (ends_in_calls or is_unsayable):
        yield Fault("wrong-ending", f"{reason} where the engine gave {sample.reason}")


def _of_content(sent: Sent, said: Sent, sample: Sample, has_items: bool) -> Iterator[Fault]:
    if "token_ids" in said or sent.get("return_token_ids"):
        tokens = tuple(said.get("token_ids", ()))
        yield from unequal("wrong-answer", "its tokens are not the engine's", tokens, sample.tokens)
    if "text" in said:
        echoed = len(said["text"]) - len(sample.text) if sent.get("echo") else 0
        text = said["text"][echoed:]
        yield from unequal("wrong-answer", "its text is not the engine's", text, sample.text)
    # A stream of items has no event for a token that has no text.
    asked = sent.get("logprobs")
    if asked is not None and asked is not False and not (has_items or sent.get("echo")):
        scored = said["logprobs"].get("content") or said["logprobs"].get("tokens") or ()
        cause = "it has not one logprob for each token"
        yield from unequal("wrong-answer", cause, len(scored), len(sample.tokens))
    if "usage" in said:
        cause = "a choice's running count of tokens"
        yield from unequal("wrong-usage", cause, said["usage"], len(sample.tokens))


def _of_usage(
    sent: Sent, reply: Reply, generations: Sequence[Generation], samples: Sequence[Sample]
) -> Iterator[Fault]:
    if (sent.get("stream_options") or {}).get("include_usage") and not reply.usage:
        yield Fault("wrong-usage", "the stream has none")
    prompt = sum(len(each.prompt) for each in generations)
    completion = 0 if _is_echo_alone(sent) else sum(len(each.tokens) for each in samples)
    rights = {"prompt": prompt, "completion": completion, "total": prompt + completion}
    if all(each.reason in _ANSWERED for each in samples):
        rights["cached"] = sum(each.cached or 0 for each in generations)
    for name in (name for name in rights if name in reply.usage):
        yield from unequal("wrong-usage", f"{name} tokens", reply.usage[name], rights[name])
    if reply.usage.get("reasoning", 0) > completion:
        yield Fault("wrong-usage", "more reasoning tokens than tokens")
