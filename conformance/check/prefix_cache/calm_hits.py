"""The hits of requests that came one at a time, while nothing had been evicted or cut short.

Timing plays no part in those, so they can be held against the same trace's on a plainer engine.
"""

from conformance.check.requests import Request
from conformance.observation.events import Work

_MOST = 1000


class CalmHits:
    def __init__(self) -> None:
        self.hits: dict[str, int] = {}  # by label
        self.is_calm = True
        self._latest: Request | None = None

    def admitted(self, request: Request, admission: Work) -> None:
        latest, self._latest = self._latest, request
        has_ended = not latest or (latest.ended_by in ("length", "stop") and not latest.preemptions)
        facts = request.call.facts
        self.is_calm &= has_ended and request.has_plain_hits and facts.n == 1 and not facts.remote
        # How far such a one runs past its end depends on the steps in flight.
        self.is_calm &= not facts.stops_on_string
        if self.is_calm and len(self.hits) < _MOST:
            self.hits[request.label] = admission.start

    def cleared(self, is_idle: bool) -> None:
        self.is_calm, self._latest = is_idle, None
