"""The hit that a prompt is owed if it begins with an earlier one, and nothing has been evicted.

So is the answer to that one, the part that two earlier ones had in common, such as a system prompt,
and each multiple of a retention interval. These hold whichever other states and partial blocks
vLLM caches on the way.
"""

from collections import Counter
from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

from conformance.check.caches import caches_of
from conformance.check.caches.attention import Attention
from conformance.check.requests import Request
from conformance.observation.events import Output, Work
from conformance.observation.profile import Profile
from conformance.observation.tokens import Tokens

_Family = tuple[int, int]  # a cache key, and a first token
_MOST_FAMILIES = 1024  # whose admissions are counted. The others are owed no hit where two part


class Promise(NamedTuple):
    """To a later prompt that begins with the first `shared` of these tokens."""

    tokens: Tokens
    shared: int
    hit: int
    must_go_on: bool = True

    def owed_to(self, prompt: Tokens) -> int:
        tokens, shared = self.tokens, self.shared
        is_due = len(prompt) >= shared + self.must_go_on and prompt[:shared] == tokens[:shared]
        return self.hit if is_due else 0


def promise_of(profile: Profile, prompt: Tokens, unit: int) -> Promise:
    """A head's block is keyed by the tokens after it too, so those must be the prompt's."""
    hit = max(0, len(prompt) - max(1, profile.key_lookahead)) // unit * unit
    # Releases differ in whether a prompt of whole blocks leaves a state before its last one.
    return Promise(prompt, len(prompt), hit, must_go_on=len(prompt) % unit == 0)


class _Prompt(NamedTuple):
    family: _Family
    tokens: Tokens
    promises: list[Promise]


class OwedHits:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._block = lcm(*(group.block_size for group in profile.groups))
        self._may_load = bool(profile.connector)
        self._is_plain = not (self._may_load or profile.key_lookahead)
        self._has_attention = any(group.kind == Attention.kind for group in profile.groups)
        self._has_state = not all(cache.grows for cache in caches_of(profile))
        self._cached: set[int] = set()
        self._admissions: Counter[_Family] = Counter()
        self._prefilling: dict[str, _Prompt] = {}
        self._answering: dict[Request, _Prompt] = {}
        self._served: dict[_Family, _Prompt] = {}  # the latest

    def publish(self, blocks: Iterable[int]) -> None:
        self._cached.update(blocks)

    def copy(self, copies: Iterable[tuple[int, int]]) -> None:
        """The copy may be the one that stays in the cache."""
        self._cached.update([target for source, target in copies if source in self._cached])

    def reuse(self, blocks: tuple[int, ...]) -> bool:
        """Whether any of them was cached."""
        if evicts := not self._cached.isdisjoint(blocks):
            self._cached.difference_update(blocks)
            self.forget_all()
        return evicts

    def forget_all(self) -> None:
        self._prefilling.clear()
        self._answering.clear()
        self._served.clear()

    def clear(self) -> None:
        """The cache is empty."""
        self._cached.clear()
        self.forget_all()

    def forget(self, request: Request) -> None:
        self._answering.pop(request, None)

    def interrupt(self, name: str) -> None:
        self._prefilling.pop(name, None)

    def owed(self, request: Request, admission: Work) -> int:
        facts, tokens = request.call.facts, admission.tokens
        if not tokens:
            return 0
        family = facts.cache_key, tokens[0]
        if family in self._admissions or len(self._admissions) < _MOST_FAMILIES:
            self._admissions[family] += 1
        # A load stands in for a hit. One that failed has undone it, and left no state on the way.
        if not request.has_plain_hits or request.has_awaited_load or facts.remote:
            return 0
        earlier = self._served.get(family) or _Prompt(family, (), [])
        if not (self._may_load and admission.start):
            own = promise_of(self._profile, tokens, self._profile.match_unit or self._block)
            prompt = self._prefilling[request.name] = _Prompt(family, tokens, [own])
            # vLLM finds where two prompts part by the hit of a group of full attention. After more
            # than one, it may part from another of them further on.
            if self._is_plain and self._has_attention and self._admissions[family] == 2:
                parting = _parting(earlier.tokens, tokens) // self._block * self._block
                prompt.promises.append(Promise(tokens, parting, parting))
        return max((promise.owed_to(tokens) for promise in earlier.promises), default=0)

    def compute(self, work: Work) -> None:
        """A window has its blocks at any length, and a Mamba layer its state at a chunk's end."""
        interval = self._profile.retention
        if interval and self._is_plain and (prompt := self._prefilling.get(work.name)):
            end = work.start + work.length
            for length in [end] if self._has_state else range(work.start + 1, end + 1):
                if length < len(prompt.tokens) and length % interval == 0:
                    prompt.promises.append(Promise(prompt.tokens, length, length))

    def begin_answer(self, request: Request) -> None:
        if prompt := self._prefilling.pop(request.name, None):
            self._served[prompt.family] = prompt
            if self._is_plain and self._profile.caches_answers:
                self._answering[request] = prompt

    def end_answer(self, request: Request, output: Output) -> None:
        prompt, profile, answer = self._answering.pop(request, None), self._profile, output.tokens
        is_whole = output.reason in ("length", "stop") and not request.call.facts.stops_on_string
        if prompt and is_whole and not request.preemptions:
            # Its last token was never computed. Steps in flight and drafts blur where it stopped.
            computed = len(prompt.tokens) + len(answer) - 1
            blur = profile.in_flight * (1 + profile.lookahead) - 1
            if (blocks := (computed - blur) // self._block) == (computed + blur) // self._block:
                tokens = prompt.tokens + answer
                prompt.promises.append(Promise(tokens, len(tokens), blocks * self._block))


def _parting(earlier: Tokens, tokens: Tokens) -> int:
    """0 unless they part, since one may go on as the other's answer did."""
    pairs = enumerate(zip(earlier, tokens, strict=False))
    return next((place for place, (one, other) in pairs if one != other), 0)
