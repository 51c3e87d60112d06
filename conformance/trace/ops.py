"""What a client can do to an engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import shake_128
from itertools import chain, count, product
from string import ascii_lowercase

# Prompts stay clear of the special tokens, and inside the presets' vocabulary.
EMBEDDED_TOKEN, STOP_TOKEN, IMAGE_TOKEN = 0, 3, 4
_PROMPT_TOKENS = bytes(8 + byte % 248 for byte in range(256))
# Both penalties, at the least that vLLM takes. Counts that are another request's then change the
# answer, and answers repeat themselves, so that n-gram drafts are accepted.
PENALTY = -2.0
_SHORT = 128
HASHED_TOKENS = 512  # for each of a request's `hash_ids`, unless it says otherwise
OUTPUT_KINDS = CUMULATIVE, DELTA, FINAL = "cumulative", "delta", "final"
STOP_KINDS = TOKEN, STRING = "token", "string"
LOADS = LATER, AT_ONCE = "later", "at once"
PAUSE_MODES = KEEP, WAIT, ABORT_ALL = "keep", "wait", "abort"


@dataclass(frozen=True)
class Prefix:
    of: str
    tokens: int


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

    @property
    def is_scripted(self) -> bool:
        """Whether the scripted connector has a part in it."""
        return bool(self.remote or self.unsure or self.sends)

    @property
    def has_own_cache_rules(self) -> bool:
        """What it hits does not follow from its prompt's tokens alone."""
        return bool(self.resumable or self.insets or self.per_token or self.skips_cache)

    @property
    def insets(self) -> tuple[Inset, ...]:
        return self.images or self.embeds

    @property
    def has_no_text(self) -> bool:
        return sum(each.tokens for each in self.embeds) == self.prompt

    @property
    def cache_key(self) -> int:
        """Requests may share cached state only if this is equal."""
        return self.salt << 32 | self.adapter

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
class Step:
    times: int = 1
    hold: bool = False


@dataclass(frozen=True)
class Abort:
    id: str
    hang_up: bool = False
    mid_step: bool = False


@dataclass(frozen=True)
class Read:
    id: str


@dataclass(frozen=True)
class Finish:
    id: str


@dataclass(frozen=True)
class Append:
    id: str
    prompt: int
    max_tokens: int | None = None

    def continuing(self, add: Add) -> Add:
        """What this input asks for. With a limit of its own, it has no stop token."""
        if self.max_tokens is None:
            return add
        return replace(add, max_tokens=self.max_tokens, stop_after=None)


@dataclass(frozen=True)
class EndInput:
    id: str


@dataclass(frozen=True)
class Compile:
    id: str
    fails: bool = False


@dataclass(frozen=True)
class Transfer:
    """Its load or its send ends."""

    id: str
    rank: int | None = None
    fails: bool = False


@dataclass(frozen=True)
class FailCopy:
    """Offloading's next store fails, or its next load that is not synchronous."""

    loads: bool = False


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
class DelayMessages:
    pass


@dataclass(frozen=True)
class DeliverMessages:
    lost: bool = False


@dataclass(frozen=True)
class Wait:
    seconds: int


@dataclass(frozen=True)
class LoadAdapter:
    adapter: int


@dataclass(frozen=True)
class RemoveAdapter:
    adapter: int


@dataclass(frozen=True)
class ResetPrefixCache:
    force: bool = False
    offloaded: bool = False


@dataclass(frozen=True)
class Pause:
    mode: str = KEEP
    clear_cache: bool = False
    sleep: bool = False

    @property
    def clears(self) -> bool:
        """Once it has paused, the core makes a forced reset and empties the encoder's cache."""
        return self.clear_cache or self.sleep


@dataclass(frozen=True)
class Resume:
    pass


Named = (
    Add | Abort | Read | Finish | Append | EndInput | Compile | Transfer | HandOver | AbortPrefill
)
OfPair = HandOver | StepPrefill | AbortPrefill | DelayMessages | DeliverMessages | Wait
OfEngine = Step | ResetPrefixCache | Pause | Resume | LoadAdapter | RemoveAdapter | FailCopy
Op = Named | OfPair | OfEngine
STEP = Step()

OPS: dict[str, type[Op]] = {
    "add": Add,
    "step": Step,
    "abort": Abort,
    "read": Read,
    "finish": Finish,
    "append": Append,
    "end_input": EndInput,
    "compile": Compile,
    "transfer": Transfer,
    "fail_copy": FailCopy,
    "hand_over": HandOver,
    "step_prefill": StepPrefill,
    "abort_prefill": AbortPrefill,
    "delay_messages": DelayMessages,
    "deliver_messages": DeliverMessages,
    "wait": Wait,
    "load_adapter": LoadAdapter,
    "remove_adapter": RemoveAdapter,
    "reset_prefix_cache": ResetPrefixCache,
    "pause": Pause,
    "resume": Resume,
}
OP_NAMES = {kind: name for name, kind in OPS.items()}


def tokens_of_distinct(images: Iterable[Image]) -> int:
    return sum({image.name: image.tokens for image in images}.values())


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
