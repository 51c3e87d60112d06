"""Background threads that run only when they are given a turn, so that a trace replays alike."""

import threading
from collections.abc import Callable
from functools import partial


class Thread:
    """It has a real thread, and the one that gave it a turn waits until it waits again."""

    def __init__(
        self, target: Callable[..., object], args: tuple[object, ...] = (), **_: object
    ) -> None:
        self._work = partial(target, *args)
        self._turn, self._back = threading.Lock(), threading.Lock()
        self._error: BaseException | None = None
        self.can_go_on: Callable[[], object] = lambda: True
        self.polls = False  # it waits only for an instant, and so looks again at every turn

    def start(self) -> None:
        self._turn.acquire()
        self._back.acquire()
        _living.append(self)
        threading.Thread(target=self._run, daemon=True).start()
        self.take_turn()

    def join(self, timeout: float | None = None) -> None:
        if self in _living:
            self.take_turn()

    def take_turn(self) -> None:
        self._turn.release()
        self._back.acquire()
        if error := self._error:
            self._error = None
            raise error

    def give_way(self) -> None:
        self._back.release()
        self._turn.acquire()

    def _run(self) -> None:
        _own.thread = self
        self._turn.acquire()
        try:
            self._work()
        except BaseException as error:  # noqa: BLE001 - raised again by whoever gave the turn
            self._error = error
        _living.remove(self)
        self._back.release()


class Event:
    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def clear(self) -> None:
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        return wait_for(self.is_set, polls=timeout is not None)


_living: list[Thread] = []
_own = threading.local()


def wait_for(condition: Callable[[], object], polls: bool = False) -> bool:
    """False if it has not come about: as at a time-out, or where nothing else can run."""
    if not condition():
        if thread := getattr(_own, "thread", None):
            thread.can_go_on, thread.polls = condition, polls
            thread.give_way()
        else:
            give_turns()
    return bool(condition())


def give_turns(to_pollers: bool = False) -> bool:
    """One to each that can go on. Whether there was any."""
    ready = [each for each in _living if each.can_go_on() or (to_pollers and each.polls)]
    for thread in ready:
        thread.take_turn()
    return bool(ready)
