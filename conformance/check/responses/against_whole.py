"""Hold a response against that of the same request, sent in one piece for a whole answer."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from conformance.check.responses import Fault, is_parsed, unequal
from conformance.check.responses.reading import Reply
from conformance.observation.clients import Conversed, Exchange
from conformance.observation.tokens import told_in

_FROM_A_PARSER = ("text", "reasoning")


def faults_in(
    client: Conversed, reference: Exchange, reply: Reply, whole: Reply
) -> Iterator[Fault]:
    own = [each for exchange in client.exchanges for each in exchange.generations]
    theirs, first = reference.generations, client.exchanges[0]
    if reply.error or whole.error or not theirs:
        return
    if not own:
        given = json.loads(first.body)
        count = given.get("count", given.get("input_tokens"))
        yield from unequal("differs", "its count is not the prompt's", count, len(theirs[0].prompt))
        return
    if len(client.exchanges) > 1:
        cause = f"{first.route} gives another prompt"
        yield from unequal("differs", cause, own[0].prompt, theirs[0].prompt)
    if [each.samples for each in own] != [each.samples for each in theirs]:
        return
    is_derendered = client.exchanges[-1].route.endswith("derender")
    has_parser = is_parsed(first, client.parsers)
    # As vLLM documents, a completion is derendered with no echo, and a parser's own ways of
    # decoding are lost, which shows in a last token that is kept.
    lacks_echo = "prompt" in first.sent and first.sent.get("echo")
    decodes_otherwise = any(client.parsers) and first.sent.get("include_stop_str_in_output")
    if len(client.exchanges) > 1 and (lacks_echo or decodes_otherwise or not is_derendered):
        return
    samples = [sample for each in own for sample in each.samples]
    is_as_told = all(list(each.tokens) == told_in(own[0].prompt) for each in samples)
    if is_as_told or not has_parser:
        # A stream of items has no event, and so no logprob, for a token that comes with no text.
        lacks_text = first.sent.get("stop") or any(len(s.text) != len(s.tokens) for s in samples)
        is_unscored = bool(reply.has_items and lacks_text and not has_parser)
        yield from _of_choices(reply, whole, has_parser, is_unscored)
    for name in ("prompt", "completion", *["reasoning"] * is_as_told):
        if name in reply.usage and name in whole.usage:
            cause = f"{name} tokens not as in the whole answer"
            yield from unequal("differs", cause, reply.usage[name], whole.usage[name])


def _of_choices(reply: Reply, whole: Reply, has_parser: bool, is_unscored: bool) -> Iterator[Fault]:
    for number in sorted(reply.choices.keys() & whole.choices.keys()):
        said, other = reply.choices[number], whole.choices[number]
        for key in sorted(said.keys() & other.keys() - ({"logprobs"} if is_unscored else set())):
            ours, right = said[key] or None, other[key] or None
            if has_parser and key in _FROM_A_PARSER:
                ours, right = (ours or "").strip(), (right or "").strip()
            if ours != right:
                cause = f"{_part(key, ours, right)} not as in the whole answer"
                yield from unequal("differs", cause, ours, right)


def _part(key: str, ours: Any, right: Any) -> str:
    if isinstance(ours, Mapping) and isinstance(right, Mapping):
        return f"{key}.{min(name for name in {*ours, *right} if ours.get(name) != right.get(name))}"
    return key
