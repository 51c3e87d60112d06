"""Tell vLLM's exceptions from our own."""

import signal
import traceback
from collections.abc import Callable
from typing import Any

from conformance.engines import EngineError, SettingsRefused, Unsupported
from conformance.observation import Failed

_STAND_INS = "conformance.backends"


def _frames(error: BaseException) -> list[tuple[str, str]]:
    return [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]


def raise_if_ours(error: Exception) -> None:
    """An exception that an adapter or probe raised means that we cannot observe this vLLM."""
    if isinstance(error, EngineError):
        raise error
    module, function = _frames(error)[-1]
    if module.startswith("conformance.engines"):
        raise EngineError(
            f"cannot observe this vLLM, whose internals differ from those we know: "
            f"{type(error).__name__}: {error} (in {module}.{function})"
        ) from error


def failed(error: Exception) -> Failed:
    raise_if_ours(error)
    # V0's model runner re-raises everything from a wrapper, which would be the cause of all.
    while error.__cause__ and type(error.__cause__) is type(error):
        assert isinstance(error.__cause__, Exception)
        error = error.__cause__
    if isinstance(error, NotImplementedError) and _frames(error)[-1][0].startswith(_STAND_INS):
        raise Unsupported(str(error)) from error
    inside = [
        function
        for module, function in _frames(error)
        if module.partition(".")[0] == "vllm" and not function.startswith("<")
    ]
    return Failed(
        "exception",
        type(error).__name__,
        inside[-1] if inside else "unknown",
        str(error),
        "".join(traceback.format_exception(error)),
    )


def note_those_of(owner: object, method: str, note: Callable[[Failed], None]) -> None:
    original = getattr(owner, method)

    def noting(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            note(failed(error))
            raise

    setattr(owner, method, noting)


def exited(status: int, where: str, stack: str = "") -> Failed:
    how = (signal.strsignal(-status) or "signal") if status < 0 else f"exit status {status}"
    return Failed("exit", how, where, "the process ended", stack)


def refusal(failure: Failed) -> SettingsRefused:
    what = f"{failure.error} in {failure.where}: {failure.message}"
    return SettingsRefused(f"vLLM did not start: {what}")
