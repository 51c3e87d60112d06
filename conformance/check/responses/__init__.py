"""What `response-contract` holds a response to."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Fault(NamedTuple):
    kind: str
    cause: str
    detail: str = ""


def unequal(kind: str, cause: str, given: object, right: object) -> list[Fault]:
    return [] if given == right else [Fault(kind, cause, f"{given!r:.200} for {right!r:.200}")]


def is_parsed(sent: Mapping[str, Any], has_reasoning_parser: bool) -> bool:
    """Whether the server looks for reasoning or tool calls in this request's answer."""
    is_chat = "messages" in sent or "input" in sent or sent.get("output_mode") == "derender"
    # With any parser, a request that wants no reasoning is not shown its tokens.
    has_tools = (
        sent.get("tools") or sent.get("parse_context") or sent.get("include_reasoning") is False
    )
    return is_chat and bool(has_reasoning_parser or has_tools)
