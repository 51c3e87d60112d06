"""What the checks need to know of a request, whoever has sent it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

OUTPUT_KINDS = CUMULATIVE, DELTA, FINAL = "cumulative", "delta", "final"


@dataclass(frozen=True)
class Inset:
    """A part of a prompt that is not text. Its tokens only hold its place."""

    id: int
    at: int
    tokens: int

    @property
    def end(self) -> int:
        return self.at + self.tokens


class Image(Inset):
    @property
    def name(self) -> str:
        """Two are the same image if this is equal."""
        return f"image {self.id} of {self.tokens} tokens"


class Embeds(Inset):
    """Rows of embeddings. Of two with one ID, the longer begins as the shorter does."""


def tokens_of_distinct(images: Iterable[Image]) -> int:
    return sum({image.name: image.tokens for image in images}.values())


class RequestFacts(NamedTuple):
    id: str  # the client's
    prompt: int  # its length
    max_tokens: int
    n: int = 1
    priority: int = 0
    outputs: str = CUMULATIVE
    stop_after: int | None = None  # its client has forced a stop at this token
    may_stop: bool = False  # at any token, as the model chooses
    stops_on_string: bool = False  # the front end sees that, and then aborts it in the core
    resumable: bool = False
    reads: bool = True  # its outputs, as they come
    hangs_up: bool = False  # before the add has returned
    salt: int = 0
    adapter: int = 0
    images: tuple[Image, ...] = ()
    embeds: tuple[Embeds, ...] = ()
    grammar: bool = False  # the one of `tokens.grammatical`
    penalties: bool = False  # both, at `tokens.PENALTY`
    per_token: bool = False  # it pools a vector for each token
    skips_cache: bool = False
    remote: int = 0  # tokens that it tells a connector to load
    prefill: bool = False  # it goes from a prefill engine to a decode engine

    @property
    def has_own_cache_rules(self) -> bool:
        """What it hits does not follow from its prompt's tokens alone."""
        return bool(self.resumable or self.insets or self.per_token or self.skips_cache)

    @property
    def insets(self) -> tuple[Inset, ...]:
        return self.images or self.embeds

    @property
    def cache_key(self) -> int:
        """Requests may share cached state only if this is equal."""
        return self.salt << 32 | self.adapter

    @property
    def stops_at(self) -> int | None:
        """The forced stop's position, unless the limit comes first."""
        return self.stop_after if (self.stop_after or 0) <= self.max_tokens else None
