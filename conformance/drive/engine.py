"""The engine under test, as a `Run` sees it."""

from collections.abc import Collection
from typing import Protocol

from conformance.observation.events import Observation
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Census, Snapshot
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Op


class Engine(Protocol):
    @property
    def profile(self) -> Profile: ...

    def whole_snapshot(self) -> Snapshot:
        """With every unit of every pool read."""

    def turn_to(self, engine: int) -> None:
        """Make that one the one that is called: a data-parallel rank, or in a pair 1 to prefill."""

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        """Make one transition: add one request, take one step, and so on."""

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Each of the engine's tables that holds any of these requests, and which."""

    def census(self, after_reset: bool = False) -> Census:
        """With `after_reset`, its caches are reset first, and the run can go no further."""
