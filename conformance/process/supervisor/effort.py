"""A clock that counts work, so that what is budgeted by it is the same under any load.

It reads in the seconds that the same work takes, roughly, on one idle core.
"""

from typing import NamedTuple

from conformance.drive.setup import Build, Setup
from conformance.drive.topology import is_spread
from conformance.observation.profile import Profile


class _Prices(NamedTuple):
    process: float
    start: float
    transition: float
    doubling_length: int  # a transition costs twice as much with this max_model_len


_PRICES = {
    "sim": _Prices(0.5, 0.06, 0.0005, 4096),
    "cpu": _Prices(1.0, 0.2, 0.005, 512),
    "gpu": _Prices(30.0, 5.0, 0.01, 4096),  # a guess: none has been measured
}
_TIMES_IF_SPREAD, _TIMES_IF_SERVED, _MOST_DOUBLINGS = 4, 8, 16


class Effort:
    """Engines that work for one command share one."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.starting = 0.0  # the part of those that went on new processes and engines

    def count_process(self, backend: str) -> None:
        self._count_starting(_PRICES[backend].process)

    def count_start(self, setup: Setup, build: Build) -> None:
        self._count_starting(_PRICES[build.backend].start * _slowness(setup, build))

    def _count_starting(self, seconds: float) -> None:
        self.seconds += seconds
        self.starting += seconds

    @staticmethod
    def of_transition(setup: Setup, build: Build, profile: Profile) -> float:
        prices = _PRICES[build.backend]
        size = 1 + min(profile.max_model_len / prices.doubling_length, _MOST_DOUBLINGS)
        return prices.transition * size * _slowness(setup, build)


def _slowness(setup: Setup, build: Build) -> int:
    if setup.front == "http":
        return _TIMES_IF_SERVED
    return _TIMES_IF_SPREAD if is_spread(setup, build) else 1
