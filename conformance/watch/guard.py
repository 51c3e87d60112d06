"""Keep our own errors from the program that we watch."""

import traceback
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from conformance.errors import EngineError
from conformance.watch.reporter import reporter

# Given what the call returned, and what it raised.
Leaving = Callable[[Any, BaseException | None], object]


class Guard:
    """The first error in any of its functions switches them all off."""

    def __init__(self, probe: str) -> None:
        self._probe, self.is_off = probe, False

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_off:
            try:
                return function(*args, **kwargs)
            except Exception as error:  # noqa: BLE001 - the program must not get it
                self.lose(_described(error))
        return None

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.run, function)

    def lose(self, why: str) -> None:
        self.is_off = True
        reporter().lose(self._probe, why)

    def intercept(self, owner: object, method: str, enter: Callable[..., Leaving | None]) -> None:
        """Call `enter` as the method is called, and what that gives once the method has ended."""
        original = getattr(owner, method)

        @wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if not (leave := self.run(enter, *args, **kwargs)):
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self.run(leave, None, error)
                raise
            self.run(leave, result, None)
            return result

        setattr(owner, method, intercepted)


def _described(error: Exception) -> str:
    """An exception's text may quote a request, so only our own is given."""
    if type(error) is EngineError and not error.__cause__:
        return str(error)
    cause = error.__cause__ or error
    *_, (frame, line) = traceback.walk_tb(cause.__traceback__ or error.__traceback__)
    name = f" ({cause.name})" if isinstance(cause, AttributeError) else ""
    return f"{type(cause).__name__}{name} in {frame.f_globals.get('__name__')}, line {line}"
