"""What the checks need to know of a request, whoever has sent it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

OUTPUT_KINDS = CUMULATIVE, DELTA, FINAL = "cumulative", "delta", "final"
# It has a row for each scored place of the prompt. Ours have one row, which stands for all.
ROWS_TO_SCORE = "prompt_logprob_token_ids"
_SCORING = frozenset({"prompt_logprobs", ROWS_TO_SCORE})
OF_PROMPT_LOGPROBS = _SCORING | {"prompt_logprob_start"}
# These change neither a request's tokens nor where it ends. Any other of vLLM's fields may.
_KEEP_THE_ANSWER = OF_PROMPT_LOGPROBS | {
    *("detokenize", "flat_logprobs", "include_stop_str_in_output", "logprobs", "skip_clone"),
    *("routed_experts_prompt_start", "skip_special_tokens", "spaces_between_special_tokens"),
    "stream_interval",
}


@lru_cache(maxsize=1024)
def decoded(params: str) -> Mapping[str, Any]:
    """A request's plain fields are kept as JSON, so that it can be hashed and stored."""
    return dict(json.loads(params or "{}"))


def encoded(params: Mapping[str, object]) -> str:
    return json.dumps(params, sort_keys=True) if params else ""


# The params of a request of whose answer nothing is known but its limit.
OPAQUE = encoded({"unknown": True})


def may_change_answer(params: str) -> bool:
    return not _KEEP_THE_ANSWER.issuperset(decoded(params))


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
    is_held: bool = False  # on its way, so outputs may wait for it
    shares_id: bool = False  # vLLM's statistics may have another request under the same ID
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
    params: str = ""  # vLLM's other fields, as `encoded`
    adapter_key: int = 0  # where its adapter was loaded under another name, or with other weights

    @property
    def is_opaque(self) -> bool:
        """Whether nothing is known of its answer but its limit."""
        return bool(self.params) and may_change_answer(self.params)

    @property
    def scores_prompt(self) -> bool:
        return not _SCORING.isdisjoint(decoded(self.params))

    @property
    def has_own_cache_rules(self) -> bool:
        """What it hits does not follow from its prompt's tokens alone."""
        if self.params and (self.is_opaque or self.scores_prompt):
            return True
        return bool(self.resumable or self.insets or self.per_token or self.skips_cache)

    @property
    def insets(self) -> tuple[Inset, ...]:
        return self.images or self.embeds

    @property
    def cache_key(self) -> int:
        """Requests may share cached state only if this is equal."""
        return self.salt << 32 | (self.adapter_key or self.adapter)

    @property
    def stops_at(self) -> int | None:
        """The forced stop's position, unless the limit comes first."""
        return self.stop_after if (self.stop_after or 0) <= self.max_tokens else None
