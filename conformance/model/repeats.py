"""The hit that a prompt is owed if it begins with an earlier one, and nothing has been evicted.

It holds whichever states and partial blocks vLLM chooses to cache on the way.
"""

from collections.abc import Iterable
from math import lcm

from conformance.model.requests import Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile
from conformance.observation.tokens import Tokens


class Repeats:
    def __init__(self, profile: Profile) -> None:
        self._unit = profile.match_unit or lcm(*(group.block_size for group in profile.groups))
        self._may_load = bool(profile.connector)
        self._cached: set[int] = set()
        self._prefilling: dict[str, tuple[int, Tokens]] = {}
        self._served: dict[tuple[int, int], Tokens] = {}  # the latest, by its key and first token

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
        if not tokens or request.preemptions or add.resumable or add.insets or add.per_token:
            return 0
        # A load stands in for a hit. One that failed has undone it, and left no state on the way.
        if request.has_awaited_load or add.remote:
            return 0
        # Releases differ in whether a prompt of whole blocks leaves a state before its last one.
        if len(tokens) % self._unit and not (self._may_load and admission.start):
            self._prefilling[request.name] = add.cache_key, tokens
        earlier = self._served.get((add.cache_key, tokens[0]), ())
        return len(earlier) // self._unit * self._unit if tokens[: len(earlier)] == earlier else 0

    def answer(self, name: str) -> None:
        if name in self._prefilling:
            key, tokens = self._prefilling.pop(name)
            self._served[key, tokens[0]] = tokens
