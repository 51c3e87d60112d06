"""The load that a prompt is owed if it begins with one that has been offloaded.

That one was computed whole and ran to its end, the engine then came to rest, and the host has had
room for every block that was ever cached.
"""

from math import lcm

from conformance.check.prefix_cache.owed_hits import Promise, promise_of
from conformance.check.requests import Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile


class OwedLoads:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        block = lcm(*(group.block_size for group in profile.groups))
        self._unit = profile.match_unit if profile.offloads_tails else block
        self._room, self._may_fail = profile.host_blocks, False
        self._computing: dict[Request, Promise] = {}
        self._stored: dict[tuple[int, int], Promise] = {}  # the latest, by its key and first token

    def take_room(self, blocks: int) -> None:
        self._room -= blocks

    def give_up(self) -> None:
        """A copy may fail from now on."""
        self._may_fail = True

    def forget_all(self) -> None:
        self._computing.clear()
        self._stored.clear()

    def empty_host(self) -> None:
        self._room = self._profile.host_blocks

    def rest(self) -> None:
        """No request is live, and no transfer is under way."""
        for request, promise in self._computing.items():
            if request.ended_by != "abort" and not request.preemptions:
                self._stored[request.call.facts.cache_key, promise.tokens[0]] = promise
        self._computing.clear()

    def owed(self, request: Request, admission: Work) -> int:
        facts, tokens = request.call.facts, admission.tokens
        if not tokens or self._room < 0 or self._may_fail or not request.has_plain_hits:
            return 0
        if not admission.start:
            self._computing[request] = promise_of(self._profile, tokens, self._unit)
        earlier = self._stored.get((facts.cache_key, tokens[0]))
        return earlier.owed_to(tokens) if earlier else 0
