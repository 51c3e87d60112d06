"""The errors that end a command: bad input, and an engine that cannot be started or observed."""

from collections.abc import Iterable
from difflib import get_close_matches

from conformance.observation.events import Failed


class BadInput(Exception):
    """The user's file, flag or value is wrong. The message says where and why."""


def shown(value: object) -> str:
    """The user's value, quoted, and short enough for one line."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def unknown(what: str, given: str, valid: Iterable[str]) -> str:
    """Say that `given` is not a valid `what`, with the nearest spelling that is."""
    options = sorted(valid)
    message = f"unknown {what} {shown(given)}"
    nearest = get_close_matches(given[:100].lower(), options, n=1, cutoff=0.5)
    if nearest:
        return f"{message}; did you mean {nearest[0]!r}?"
    return f"{message}; choose from {', '.join(options)}" if len(options) <= 20 else message


class EngineError(Exception):
    """The engine could not be started or observed."""


class SettingsRefused(EngineError):
    """vLLM declined, on purpose, to start with these settings."""

    def __init__(self, message: str, reason: str) -> None:
        """`reason` is the same for refusals that differ only in their numbers."""
        super().__init__(message, reason)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[0])


class StartCrashed(EngineError):
    """vLLM's code raised as it started, and did not mean to."""

    during = "start-up"

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        failure = self.failure
        return f"vLLM crashed as it started: {failure.error} in {failure.where}: {failure.message}"


class LeftUnfit(EngineError):
    """The last example has left something that only a new engine is rid of."""


class ResetRaised(LeftUnfit):
    """vLLM's code raised as the engine was emptied."""


class StandInFault(EngineError):
    """One of our stand-ins failed, or vLLM needed something that the backend lacks."""


class Unsupported(EngineError):
    """The engine lacks a front, or something that an operation needs."""


class SettingUnsupported(Unsupported):
    """The backend cannot run this model with one of its settings."""

    def __init__(self, message: str, setting: str) -> None:
        super().__init__(message, setting)
        self.setting = setting

    def __str__(self) -> str:
        return str(self.args[0])


class EngineLost(EngineError):
    """The engine's process hung or ended outside a transition."""

    def __init__(self, during: str, failure: Failed) -> None:
        super().__init__(
            f"the engine's process was lost during {during} ({failure.error}):\n{failure.stack}"
        )
        self.during, self.failure = during, failure
