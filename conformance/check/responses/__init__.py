"""What `response-contract` holds a response to."""

from typing import NamedTuple

from conformance.observation.clients import Exchange, Parsers


class Fault(NamedTuple):
    kind: str
    cause: str
    detail: str = ""


def unequal(kind: str, cause: str, given: object, right: object) -> list[Fault]:
    return [] if given == right else [Fault(kind, cause, f"{given!r:.200} for {right!r:.200}")]


def is_parsed(exchange: Exchange, parsers: Parsers) -> bool:
    """Whether the server looks for reasoning or tool calls in this request's answer."""
    sent = exchange.sent
    is_chat = "messages" in sent or "input" in sent or sent.get("output_mode") == "derender"
    # Anthropic's route looks for calls whether or not the request has tools.
    has_tools = any(map(sent.get, ("tools", "tool_choice", "parse_context")))
    has_tools |= "/messages" in exchange.route
    # With any parser, a request that wants no reasoning is not shown its tokens.
    hides = sent.get("include_reasoning") is False
    return is_chat and bool(parsers.of_reasoning or (parsers.of_calls and (has_tools or hides)))
