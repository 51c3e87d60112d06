"""What the clients of a front end are waiting for, and what those of a server were told."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from conformance.observation.tokens import Tokens

if TYPE_CHECKING:
    from conformance.observation.events import Failed

# Between a client's ID and the number of a later call that its request makes to the engine.
SIBLING = "~"
EVENTS, JSON = "text/event-stream", "application/json"
# Fields of a request that the sampler is to get as they were sent.
PASSED_ON = (
    *("seed", "min_tokens", "ignore_eos", "bad_words", "allowed_token_ids", "stop"),
    *("presence_penalty", "frequency_penalty", "include_stop_str_in_output"),
)


class Waiting(NamedTuple):
    """A client that is connected to the server, or whose request is held."""

    calls: tuple[str, ...] = ()  # that it has made to the engine so far
    is_unread: bool = False
    held_at: str = ""


class Clients(NamedTuple):
    """All that wait, whenever that has changed."""

    waiting: Mapping[str, Waiting]


class Sent(NamedTuple):
    """The request that an add has become."""

    route: str
    body: Mapping[str, Any]


class Dropped(NamedTuple):
    """The server has stopped taking a call's outputs, so the engine is to abort it."""

    id: str


class Sample(NamedTuple):
    """One child's whole answer, as the engine gave it to the server."""

    tokens: Tokens = ()
    text: str = ""
    reason: str | None = None
    logprobs: tuple[tuple[float, int], ...] = ()  # each token's, and how many tokens were scored
    stopped_at: int | str | None = None  # the token or the string
    vector: tuple[float, ...] = ()  # if it is pooled into one


class Generation(NamedTuple):
    """One call that the server made to the engine."""

    prompt: Tokens
    fields: Mapping[str, Any]  # some that it was given, under the names that clients use
    samples: tuple[Sample, ...]
    cache: Mapping[str, int]  # its prompt's tokens that were "cached", and "written" there
    is_open: bool
    has_failed: bool  # for a reason that another check has seen, or that the trace gave
    has_raised: bool = False  # its call of the engine


class Exchange(NamedTuple):
    """One HTTP request, and as much of its response as has come."""

    route: str
    sent: Mapping[str, Any]
    status: int | None
    media_type: str
    body: bytes
    is_complete: bool
    is_handled: bool  # its handler has returned
    raised: "Failed | None"  # the first exception that the server logged or turned into a response
    generations: tuple[Generation, ...]


class Parsers(NamedTuple):
    """Those that the server has."""

    of_reasoning: bool = False
    of_calls: bool = False


class Conversed(NamedTuple):
    """A client has no more to wait for: it was answered, has hung up, or never will be answered."""

    id: str
    exchanges: tuple[Exchange, ...]
    reference: Exchange | None = None  # the same request, sent for a whole answer
    has_hung_up: bool = False
    is_valid: bool = False  # so no refusal is right. A request that may be invalid is not
    parsers: Parsers = Parsers()


class Load(NamedTuple):
    """What `/load` says while no request is being handled."""

    requests: int


def data_in(stream: bytes) -> list[str]:
    """Of each server-sent event."""
    lines = (line for line in stream.split(b"\n") if line.startswith(b"data:"))
    return [line.removeprefix(b"data:").strip().decode() for line in lines]
