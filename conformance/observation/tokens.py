"""Tokens, and those that `sim` makes up."""

from collections.abc import Iterable

Tokens = tuple[int, ...]


def made_up_token(seed: int, before: Iterable[int]) -> int:
    """What `sim` samples after these tokens. Stored traces rely on this never changing."""
    return 8 + hash((seed, *before)) % 248
