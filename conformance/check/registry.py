"""How an invariant's file says when each of its checks runs.

A later violation is put down to an earlier one, so `order` puts causes before their effects. With
`where`, a check costs nothing on an engine that lacks its feature.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Generic, TypeVar

from conformance.check.ledger import Ledger
from conformance.check.transition import Drained, Over
from conformance.check.violations import Violation
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Snapshot

_Check = TypeVar("_Check")
_LAST = 1000


class Checks(Generic[_Check]):
    def __init__(self) -> None:
        self._all: list[tuple[int, _Check, Callable[[Profile], object]]] = []

    def __call__(
        self, order: int = _LAST, where: Callable[[Profile], object] = lambda _: True
    ) -> Callable[[_Check], _Check]:
        def register(check: _Check) -> _Check:
            self._all.append((order, check, where))
            self._all.sort(key=lambda each: each[0])
            return check

        return register

    def on(self, profile: Profile, without: Collection[str]) -> list[_Check]:
        """`without` names invariants."""
        modules = tuple(f".{name.replace('-', '_')}" for name in without)
        fitting = (check for _, check, where in self._all if where(profile))
        return [check for check in fitting if not check.__module__.endswith(modules)]


# These read events alone, and so still hold good when the engine has failed half-way.
on_events = Checks[Callable[[Ledger], Iterable[Violation]]]()
on_snapshot = Checks[Callable[[Ledger, Snapshot], Iterable[Violation]]]()
after_drain = Checks[Callable[[Ledger, Drained], Iterable[Violation]]]()
# After the drain, and before the monitor forgets any call.
when_over = Checks[Callable[[Ledger, Over], Iterable[Violation]]]()
