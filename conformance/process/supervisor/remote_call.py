"""Follow, by its log, a function that runs beside the engine."""

from collections.abc import Callable
from typing import Any

from conformance.process.log import Reader
from conformance.process.wire import Doing

# Emptying an engine, or reading all of it, may take this many times as long as a transition.
BRIEF_CALL_HANGS = 10
IN_THE_RUN = "the run"


class Visit:
    def __init__(
        self,
        log: Reader,
        take: Callable[[Any], None],
        answer: Callable[[Any], object],
        hang_seconds: float,
    ) -> None:
        self._log, self._take, self._answer = log, take, answer
        self._hang_seconds = self.patience = hang_seconds
        self.during = "a call"

    def answer(self, about: Any) -> object:
        return self._answer(about)

    def catch_up(self) -> bool:
        has_moved = False
        for entry in self._log.new_entries():
            has_moved = True
            if type(entry) is Doing:
                self.during = entry.what
            else:
                self.during = IN_THE_RUN
                self._take(entry)
        self.patience = self._hang_seconds * (1 if self.during is IN_THE_RUN else BRIEF_CALL_HANGS)
        return has_moved
