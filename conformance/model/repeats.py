"""The hit that a prompt is owed if it begins with an earlier one, and nothing has been evicted.

So is the part that two earlier ones had in common, such as a system prompt, and each multiple of a
retention interval. These hold whichever other states and partial blocks vLLM caches on the way.
"""

from collections import Counter
from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

from conformance.model.caches import caches_of
from conformance.model.caches.attention import Attention
from conformance.model.requests import Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile
from conformance.observation.tokens import Tokens

_Family = tuple[int, int]  # a cache key, and a first token


class _Prompt(NamedTuple):
    tokens: Tokens
    kept: list[int]  # lengths at which a prompt that parts from it later can go on


class Repeats:
    def __init__(self, profile: Profile) -> None:
        self._unit = profile.match_unit or lcm(*(group.block_size for group in profile.groups))
        self._may_load = bool(profile.connector)
        # vLLM finds where two prompts part by the hit of a group of full attention.
        has_attention = any(group.kind == Attention.kind for group in profile.groups)
        self._sees_partings = has_attention and not (profile.connector or profile.match_unit)
        self._retention = profile.retention
        self._has_state = not all(cache.grows for cache in caches_of(profile))
        self._cached: set[int] = set()
        self._admissions: Counter[_Family] = Counter()
        self._prefilling: dict[str, tuple[_Family, _Prompt]] = {}
        self._served: dict[_Family, _Prompt] = {}  # the latest

    def publish(self, blocks: Iterable[int]) -> None:
        self._cached.update(blocks)

    def copy(self, copies: Iterable[tuple[int, int]]) -> None:
        """The copy may be the one that stays in the cache."""
        self._cached.update([target for source, target in copies if source in self._cached])

    def reuse(self, blocks: tuple[int, ...]) -> None:
        if not self._cached.isdisjoint(blocks):
            self._cached.difference_update(blocks)
            self.forget_all()

    def forget_all(self) -> None:
        self._prefilling.clear()
        self._served.clear()

    def interrupt(self, name: str) -> None:
        self._prefilling.pop(name, None)

    def owed(self, request: Request, admission: Work) -> int:
        add, tokens = request.call.add, admission.tokens
        if not tokens:
            return 0
        self._admissions[family := (add.cache_key, tokens[0])] += 1
        # A load stands in for a hit. One that failed has undone it, and left no state on the way.
        if not request.has_plain_hits or request.has_awaited_load or add.remote:
            return 0
        earlier, kept = self._served.get(family, ((), []))
        # Releases differ in whether a prompt of whole blocks leaves a state before its last one.
        if len(tokens) % self._unit and not (self._may_load and admission.start):
            # After more than one, it may part from another of them further on.
            is_second = self._sees_partings and self._admissions[family] == 2
            parting = [self._parting(earlier, tokens)] if is_second else []
            self._prefilling[request.name] = family, _Prompt(tokens, parting)
        if earlier and tokens[: len(earlier)] == earlier:
            return len(earlier) // self._unit * self._unit
        shared = (end for end in kept if end < len(tokens) and tokens[:end] == earlier[:end])
        return max(shared, default=0)

    def compute(self, work: Work) -> None:
        """A window has its blocks at any length, and a Mamba layer its state at a chunk's end."""
        if self._retention and not self._may_load and work.name in self._prefilling:
            (_, prompt), end = self._prefilling[work.name], work.start + work.length
            lengths = [end] if self._has_state else range(work.start + 1, end + 1)
            inside = (each for each in lengths if each < len(prompt.tokens))
            prompt.kept.extend(each for each in inside if each % self._retention == 0)

    def answer(self, name: str) -> None:
        if name in self._prefilling:
            family, prompt = self._prefilling.pop(name)
            self._served[family] = prompt

    def _parting(self, earlier: Tokens, tokens: Tokens) -> int:
        """0 unless they part, since one may go on as the other's answer did."""
        pairs = enumerate(zip(earlier, tokens, strict=False))
        parting = next((place for place, (one, other) in pairs if one != other), 0)
        return parting // self._unit * self._unit
