"""The ledger's records of requests, as the client and as the engine know them."""

from dataclasses import InitVar, dataclass, field
from enum import StrEnum

from conformance.observation.calls import Append
from conformance.observation.events import Output
from conformance.observation.facts import FINAL, RequestFacts
from conformance.observation.tokens import MadeUpTokens, Tokens, grammatical


class Phase(StrEnum):
    WAITING = "waiting"
    PREFILL = "mid-prefill"
    DECODE = "decoding"
    PREEMPTED = "preempted"
    COMPILING = "awaiting its grammar"
    AWAITING = "awaiting input"
    ENDED = "ended"


_IDLE = frozenset((Phase.COMPILING, Phase.AWAITING, Phase.ENDED))


@dataclass(eq=False, slots=True)
class Call:
    """One use of a client's ID."""

    facts: RequestFacts
    label: str
    tokens: InitVar[Tokens]
    number: int = 0  # of the calls before it
    requests: tuple["Request", ...] = ()
    outputs: dict[int, Output] = field(default_factory=dict)  # the latest of each child
    aborted: bool = False
    is_dismissed: bool = False  # a pause aborted everything, and it is owed word of that
    is_compiling: bool = False
    grammar_has_failed: bool = False
    may_end_in_error: bool = False  # a load has failed, and the policy is to fail
    is_shortened: bool = False  # by a connector, of which the front end knows nothing
    reads: bool = True
    has_lagged: bool = False  # outputs have waited for it, or on their way to it
    endings: int = 0  # outputs that said the request had finished
    # A resumable request answers each input in turn. Any other has just the one.
    inputs: tuple[int, ...] = ()
    asked: tuple[RequestFacts, ...] = ()  # each input's limits
    appended: Tokens = ()
    answered: int = 0
    answered_tokens: int = 0
    input_has_ended: bool = False
    # What a session goes on from: not an answer's last token, nor an input that did not fit.
    kept: Tokens = ()
    context: int = 0  # how many tokens come before the answer now due
    _prompt: Tokens | bytes = ()
    _before_answer: Tokens | bytes = ()
    # On `sim`, for each child: what follows from those, and from its answer so far.
    _made_up: dict[int, MadeUpTokens] = field(default_factory=dict)

    def __post_init__(self, tokens: Tokens) -> None:
        self._prompt = self._before_answer = _compact(tokens)
        self.inputs, self.asked, self.context = (len(tokens),), (self.facts,), len(tokens)
        self.reads, self.is_compiling = self.facts.reads, self.facts.grammar
        self.aborted = self.facts.hangs_up
        self.has_lagged = not self.reads or self.facts.outputs == FINAL or self.facts.is_held

    @property
    def prompt(self) -> Tokens:
        return tuple(self._prompt)

    @property
    def is_open(self) -> bool:
        """The client still expects output, so it may not use the ID again."""
        return not self.aborted and not self.endings

    @property
    def has_unread(self) -> bool:
        """A session ends for the ledger once its last output is queued, and not once it is read."""
        return not (self.reads or self.aborted) and (self.facts.resumable or not self.endings)

    @property
    def is_runnable(self) -> bool:
        return any(request.is_runnable for request in self.requests)

    @property
    def now_asked(self) -> RequestFacts:
        return self.asked[min(self.answered, len(self.asked) - 1)] if self.answered else self.facts

    def append(self, append: Append, tokens: Tokens) -> None:
        self.inputs += (len(tokens),)
        asked = self.facts
        if limit := append.max_tokens:
            asked = asked._replace(max_tokens=limit, stop_after=None, stops_on_string=False)
        self.asked += (asked,)
        self.appended += tokens
        if self.answered == len(self.inputs) - 1:
            self._take_next_input()

    def shorten(self, length: int) -> None:
        self._prompt = self._before_answer = self._prompt[:length]
        self.inputs, self.context, self.is_shortened = (length,), length, True

    def end_input(self) -> None:
        """With nothing left to answer, its stream ends at once and with no further output."""
        self.input_has_ended = True
        self.endings += self.answered >= len(self.inputs)

    def close_answer(self, tokens_so_far: Tokens) -> None:
        if answer := tokens_so_far[self.answered_tokens :]:
            self.kept = (*self._before_answer, *answer[:-1])
        self.answered += 1
        self.answered_tokens = len(tokens_so_far)
        self._take_next_input()

    def made_up(self, output: Output, first: int) -> list[int]:
        """For each token of an output from `first` on, the one that `sim` makes up there."""
        source, start = self._made_up.get(output.child), self.answered_tokens
        first = max(first, start)
        if source is None or source.length != 1 + self.context + first - start:
            # vLLM gives each child the request's seed, which is 0, plus its number.
            before = (*self._before_answer, *output.tokens[start:first])
            source = self._made_up[output.child] = MadeUpTokens(output.child, before)
        due = []
        for place, token in enumerate(output.tokens[first:], first):
            following = source.following()
            due.append(grammatical(following, place) if self.facts.grammar else following)
            source.add(token)
        if output.finished:
            self._made_up.clear()
        return due

    def _take_next_input(self) -> None:
        start = sum(self.inputs[1 : self.answered])
        length = sum(self.inputs[self.answered : self.answered + 1])
        self._before_answer = self.kept + self.appended[start : start + length]
        self.context, self._made_up = len(self._before_answer), {}


def _compact(tokens: Tokens) -> Tokens | bytes:
    """Prompts are kept long after their end. Only a model's own tokens can exceed a byte."""
    try:
        return bytes(tokens)
    except ValueError:
        return tokens


@dataclass(eq=False, slots=True)
class Request:
    """What the scheduler knows as one request: a call, or one child of it."""

    name: str
    label: str
    call: Call
    admitted_after: int  # decisions begun before it was added
    phase: Phase = Phase.WAITING
    on_worker: bool = False  # the worker has ever seen it
    preemptions: int = 0
    preempted_in: int = -1  # the decisions begun by then
    arrival: float = 0.0
    place: int = 0  # among all admissions, of its latest
    first_hit: int | None = None  # in tokens, where its first admission began
    reached: int = 0  # the furthest token computed since it was last admitted
    furthest: int = 0  # and ever
    loaded: int = 0  # the tokens for which a connector was given blocks, since then
    has_awaited_load: bool = False
    starts: tuple[int, ...] = ()  # of its last works, as many as can be in flight
    sampled: list[int] = field(default_factory=list)  # by the worker, and in no output yet
    ended_by: str = ""
    ended_while: Phase | None = None
    ended_after: int = 0  # decisions begun before the scheduler learned of the ending
    was_pending: bool = False
    deliveries: int = 0
    freed: tuple[int, ...] = ()  # the sequences that its cache manager was asked to free
    handovers: int = 0  # how often a connector was told of its ending

    @property
    def is_running(self) -> bool:
        return self.phase is Phase.PREFILL or self.phase is Phase.DECODE

    @property
    def is_runnable(self) -> bool:
        return self.phase not in _IDLE

    @property
    def has_plain_hits(self) -> bool:
        """Its next admission is its first, and goes by the tokens of its prompt alone."""
        return not (self.preemptions or self.call.facts.has_own_cache_rules)

    @property
    def known_tokens(self) -> Tokens:
        """Its prompt, and what its client has of its first answer if it is the first child."""
        call = self.call
        is_followed = 0 in call.outputs and call.requests[0] is self and not call.answered
        return call.prompt + (call.outputs[0].tokens if is_followed else ())

    def take_sampled(self, tokens: Tokens) -> bool:
        """Whether all were sampled. The scheduler drops some, past an ending or a forced reset."""
        if self.sampled == list(tokens):
            self.sampled = []
            return True
        rest = iter(self.sampled)
        found = all(token in rest for token in tokens)
        self.sampled = list(rest)
        return found
