"""How bad input is reported."""

from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(Exception):
    """The user's file, flag or value is wrong. The message says where and why."""


def shown(value: object) -> str:
    """The user's value, quoted, and short enough for one line."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def unknown(what: str, given: str, valid: Iterable[str]) -> str:
    """Say that `given` is not a valid `what`, with the nearest spelling that is."""
    options = sorted(valid)
    message = f"unknown {what} {shown(given)}"
    nearest = get_close_matches(given[:100].lower(), options, n=1, cutoff=0.5)
    if nearest:
        return f"{message}; did you mean {nearest[0]!r}?"
    return f"{message}; choose from {', '.join(options)}" if len(options) <= 20 else message
