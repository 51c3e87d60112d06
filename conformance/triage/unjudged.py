"""The sightings of one signature that await judgment, and which is worth judging next."""

from collections import deque
from typing import NamedTuple

from conformance.run.record import Sighting
from conformance.trace.model import Trace
from conformance.triage.needs import traits

_MOST = 30
_START = 60  # transitions that cost as much as starting an engine


class Case(NamedTuple):
    sighting: Sighting
    trace: Trace
    traits: frozenset[str]


class Unjudged:
    def __init__(self) -> None:
        self.urgent: deque[Case] = deque()  # these are judged whatever the budget
        self.taken = 0
        self._others: deque[Case] = deque(maxlen=_MOST)
        self._judged: deque[frozenset[str]] = deque(maxlen=_MOST)

    def __bool__(self) -> bool:
        return bool(self.urgent or self._others)

    def add(self, sighting: Sighting, trace: Trace, is_urgent: bool) -> None:
        (self.urgent if is_urgent else self._others).append(
            Case(sighting, trace, frozenset(traits(trace)))
        )

    def take(self) -> Case:
        """The one least like those before, for what it costs to replay.

        Another fault is likeliest in another setting.
        """
        if self.urgent:
            case = self.urgent.popleft()
        else:
            self._others.remove(case := max(self._others, key=self._worth))
        self._judged.append(case.traits)
        self.taken += 1
        return case

    def _worth(self, case: Case) -> float:
        novelty = min((len(case.traits ^ judged) for judged in self._judged), default=0)
        return (1 + novelty) / (_START + case.sighting.transition)
