"""The load that a prompt is owed if it begins with one that has been offloaded.

That one was computed whole and ran to its end, the engine then came to rest, and the host has had
room for every block that was ever cached.
"""

from math import lcm

from conformance.model.requests import Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile
from conformance.observation.tokens import Tokens


class Reloads:
    def __init__(self, profile: Profile) -> None:
        self._unit = lcm(*(group.block_size for group in profile.groups))
        self._room = profile.host_blocks
        self._computing: dict[Request, Tokens] = {}
        self._stored: dict[tuple[int, int], Tokens] = {}  # the latest, by its key and first token

    def take_room(self, blocks: int) -> None:
        self._room -= blocks

    def give_up(self) -> None:
        """A copy may fail from now on."""
        self._room = -1

    def forget_all(self) -> None:
        self._computing.clear()
        self._stored.clear()

    def rest(self) -> None:
        """No request is live, and no transfer is under way."""
        for request, tokens in self._computing.items():
            if request.ended_by != "abort" and not request.preemptions:
                self._stored[request.call.add.cache_key, tokens[0]] = tokens
        self._computing.clear()

    def owed(self, request: Request, admission: Work) -> int:
        add, tokens = request.call.add, admission.tokens
        if not tokens or self._room < 0 or not request.has_plain_hits:
            return 0
        # Releases differ in whether a prompt of whole blocks leaves a state before its last one.
        if len(tokens) % self._unit and not admission.start:
            self._computing[request] = tokens
        earlier = self._stored.get((add.cache_key, tokens[0]), ())
        return len(earlier) // self._unit * self._unit if tokens[: len(earlier)] == earlier else 0
