"""A trace's operations. Most are one call to the engine, and some stand for several."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import shake_128
from itertools import chain, count, product
from operator import attrgetter
from string import ascii_lowercase
from typing import Any

from conformance.observation.calls import (
    CALL_NAMES,
    AbortRequests,
    AddRequest,
    EngineCall,
    MethodCalled,
)
from conformance.observation.calls import STEP as STEP
from conformance.observation.calls import Append as Append
from conformance.observation.calls import Compile as Compile
from conformance.observation.calls import DelayMessages as DelayMessages
from conformance.observation.calls import Deliver as Deliver
from conformance.observation.calls import DeliverMessages as DeliverMessages
from conformance.observation.calls import EndInput as EndInput
from conformance.observation.calls import FailCopy as FailCopy
from conformance.observation.calls import LoadAdapter as LoadAdapter
from conformance.observation.calls import Pause as Pause
from conformance.observation.calls import Read as Read
from conformance.observation.calls import Release as Release
from conformance.observation.calls import RemoveAdapter as RemoveAdapter
from conformance.observation.calls import ResetPrefixCache as ResetPrefixCache
from conformance.observation.calls import Resume as Resume
from conformance.observation.calls import ShutDown as ShutDown
from conformance.observation.calls import Step as Step
from conformance.observation.calls import Transfer as Transfer
from conformance.observation.calls import Wait as Wait
from conformance.observation.facts import (
    CUMULATIVE,
    Embeds,
    Image,
    Inset,
    RequestFacts,
    decoded,
    encoded,
)
from conformance.trace.surface import CALLS

# Prompts stay clear of the special tokens, and inside the presets' vocabulary.
_PROMPT_TOKENS = bytes(8 + byte % 248 for byte in range(256))
_SHORT = 128
HASHED_TOKENS = 512  # for each of a request's `hash_ids`, unless it says otherwise
STOP_KINDS = TOKEN, STRING = "token", "string"
TABLES = "params", "body"  # the fields of an add that hold JSON
_of_http = attrgetter("route", "body", "more_prompts", "as_text", "says", "request_id", "twice")
LOADS = LATER, AT_ONCE = "later", "at once"


@dataclass(frozen=True)
class Prefix:
    of: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Add:
    id: str
    prompt: int
    max_tokens: int
    count: int | None = None
    n: int = 1
    priority: int = 0
    stop_after: int | None = None
    prefix: Prefix | None = None
    resumable: bool = False
    reads: bool = True
    salt: int = 0
    outputs: str = CUMULATIVE
    adapter: int = 0
    images: tuple[Image, ...] = ()
    stop_on: str = TOKEN
    grammar: bool = False
    penalties: bool = False
    embeds: tuple[Embeds, ...] = ()
    per_token: bool = False
    hang_up_after: int | None = None
    remote: int = 0
    load: str = LATER
    unsure: int = 0
    bad_block: int | None = None
    sends: bool = False
    hash_ids: tuple[int, ...] = ()
    prefill: bool = False
    reports_hits: bool = False
    skips_cache: bool = False
    hash_tokens: int | None = None
    slow_send: bool = False
    params: str = ""  # as `facts.encoded`
    held_at: str = ""  # one of `calls.HOLDS`
    held_after: int = 0  # so many awaits of that kind have passed
    rank: int | None = None  # of data parallelism. With None the balancer picks
    # The rest say how it is sent over HTTP.
    route: str = ""
    body: str = ""  # more fields, as `facts.encoded`
    more_prompts: tuple[int, ...] = ()  # their lengths
    as_text: bool = False
    says: str = ""
    request_id: str = ""
    twice: bool = False

    may_stop = False  # it is deaf to the end-of-text token
    adapter_key = 0  # the ledger knows what was loaded

    @property
    def hangs_up(self) -> bool:
        return self.hang_up_after is not None

    @property
    def is_held(self) -> bool:
        return bool(self.held_at)

    @property
    def shares_id(self) -> bool:
        return bool(self.request_id)

    @property
    def needs_http(self) -> bool:
        return any(_of_http(self))

    @property
    def is_scripted(self) -> bool:
        """Whether the scripted connector has a part in it."""
        return bool(self.remote or self.unsure or self.sends)

    @property
    def insets(self) -> tuple[Inset, ...]:
        return self.images or self.embeds

    @property
    def has_no_text(self) -> bool:
        return sum(each.tokens for each in self.embeds) == self.prompt

    @property
    def stops_at(self) -> int | None:
        """The stop token's position, unless the limit comes first."""
        return self.stop_after if (self.stop_after or 0) <= self.max_tokens else None

    @property
    def stops_on_string(self) -> bool:
        """The front end sees that, and then aborts the request in the core."""
        return self.stop_on == STRING and bool(self.stops_at)

    def with_prompt(self, length: int) -> "Add":
        """And with as much of its prefix, images and embeddings as fits that."""
        prefix = self.prefix and replace(self.prefix, tokens=min(self.prefix.tokens, length))
        images = tuple(image for image in self.images if image.end <= length)
        embeds = tuple(
            replace(each, tokens=min(each.tokens, length - each.at))
            for each in self.embeds
            if each.at < length
        )
        fitted = replace(self, prompt=length, prefix=prefix, images=images, embeds=embeds)
        ids = self.hash_ids[: -(-length // (self.hash_tokens or HASHED_TOKENS))]
        return replace(fitted, hash_ids=ids) if ids != self.hash_ids else fitted

    def without_keys(self) -> Iterator[tuple[str, "Add"]]:
        """Each key of `params` and of `body`, and this request without it."""
        for table in TABLES:
            given = decoded(getattr(self, table))
            for name in given:
                rest: Any = {table: encoded({key: given[key] for key in given if key != name})}
                yield f"{table}.{name}", replace(self, **rest)

    def continued_by(self, append: Append) -> "Add":
        """What that input asks for. With a limit of its own, it has no stop token."""
        if append.max_tokens is None:
            return self
        return replace(self, max_tokens=append.max_tokens, stop_after=None)

    def own_tokens(self) -> tuple[int, ...]:
        """Its prompt, before a prefix, images or embeddings take their places."""
        if not self.hash_ids:
            return tokens_of(self.id, self.prompt)
        parts = (tokens_of(f"#{each}", self.hash_tokens or HASHED_TOKENS) for each in self.hash_ids)
        hashed = tuple(chain.from_iterable(parts))[: self.prompt]
        return hashed + tokens_of(self.id, self.prompt - len(hashed))

    def singles(self) -> list["Add"]:
        """One operation for each request that this one adds."""
        if self.count is None:
            return [self]
        return [replace(self, id=f"{self.id}{i}", count=None) for i in range(self.count)]


@dataclass(frozen=True)
class Abort:
    id: str
    hang_up: bool = False
    mid_step: bool = False
    slow_send: bool = False


@dataclass(frozen=True)
class Finish:
    id: str


@dataclass(frozen=True)
class HandOver:
    """From the prefill engine to the decode engine."""

    id: str


@dataclass(frozen=True)
class StepPrefill:
    times: int = 1


@dataclass(frozen=True)
class AbortPrefill:
    id: str


@dataclass(frozen=True)
class CallMethod:
    method: str


Named = (
    Add
    | Abort
    | Read
    | Release
    | Finish
    | Append
    | EndInput
    | Compile
    | Transfer
    | HandOver
    | AbortPrefill
)
OfPair = HandOver | StepPrefill | AbortPrefill | DelayMessages | DeliverMessages | Wait
ForEveryRank = ResetPrefixCache | Pause | Resume | LoadAdapter | RemoveAdapter | CallMethod
Op = Named | OfPair | ForEveryRank | Step | Deliver | FailCopy | ShutDown

OP_NAMES: dict[type[Op], str] = {
    Add: "add",
    Abort: "abort",
    Finish: "finish",
    HandOver: "hand_over",
    StepPrefill: "step_prefill",
    AbortPrefill: "abort_prefill",
    CallMethod: "call",
    **{kind: name for kind, name in CALL_NAMES.items() if issubclass(kind, Op)},
}
OPS = {name: kind for kind, name in OP_NAMES.items()}
_facts_of = attrgetter(*RequestFacts._fields)


def facts_of(add: Add) -> RequestFacts:
    return RequestFacts._make(_facts_of(add))


def as_call(op: Op) -> EngineCall:
    """What the monitor is told of an operation that makes one transition."""
    if type(op) is Add:
        return AddRequest(facts_of(op))
    if type(op) is Abort:
        return AbortRequests((op.id,), op.hang_up, op.mid_step)
    if type(op) is CallMethod:
        return MethodCalled(op.method, CALLS[op.method].may_refuse, CALLS[op.method].discards)
    return op  # type: ignore[return-value]


def fresh_ids() -> Iterator[str]:
    """a, b, ... z, aa, ab, ...: letters alone, since a burst appends digits."""
    for length in count(1):
        yield from map("".join, product(ascii_lowercase, repeat=length))


def renamed(op: Op, name_for: Callable[[str], str]) -> Op:
    if isinstance(op, Named):
        op = replace(op, id=name_for(op.id))
    if isinstance(op, Add) and op.prefix:
        op = replace(op, prefix=replace(op.prefix, of=name_for(op.prefix.of)))
    return op


def tokens_of(request_id: str, length: int) -> tuple[int, ...]:
    """The tokens that follow from an ID. Stored traces rely on these never changing."""
    return _first_tokens(request_id)[:length] if length <= _SHORT else _tokens(request_id, length)


@lru_cache(maxsize=256)
def _first_tokens(request_id: str) -> tuple[int, ...]:
    """A search uses the same few IDs in every example."""
    return _tokens(request_id, _SHORT)


def _tokens(request_id: str, length: int) -> tuple[int, ...]:
    return tuple(shake_128(request_id.encode()).digest(length).translate(_PROMPT_TOKENS))
