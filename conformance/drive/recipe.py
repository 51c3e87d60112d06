"""How to make a scheduler like an engine's, with no model and no device."""

from typing import NamedTuple


class Made(NamedTuple):
    """A name, or with arguments a call of it. An argument whose key is a digit has no keyword."""

    module: str  # empty for a builtin or a variable
    name: str
    arguments: dict[str, object] | None = None


class Recipe(NamedTuple):
    # Each assigns a value. The last has no target, and is the scheduler.
    # The variable `folder` holds a model's config.
    steps: tuple[tuple[str, object], ...]
    drafts: int
    hash_block_size: int
    indexes_output: bool  # whether a runner's output says where each request is in it
