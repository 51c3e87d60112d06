"""The engine under test, as a `Run` sees it, and the errors that it may raise."""

from collections.abc import Collection
from typing import Protocol

from conformance.observation.events import Failed, Observation
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Op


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


class Engine(Protocol):
    @property
    def profile(self) -> Profile: ...

    def whole_snapshot(self) -> Snapshot:
        """With every unit of every pool read."""

    def turn_to(self, prefill: bool) -> None:
        """Of a pair, make that engine the one that is called."""

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        """Make one transition: add one request, take one step, and so on."""

    def tables_holding(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Each of the engine's tables that holds any of these requests, and which."""
