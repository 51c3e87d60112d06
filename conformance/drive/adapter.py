"""What the V0 and V1 adapters share: turning one call into one observation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any

from conformance.drive.recipe import Recipe
from conformance.errors import Unsupported
from conformance.observation.calls import AddRequest, Append, MethodCalled
from conformance.observation.events import Called, Event, Failed, Observation, is_silent
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Census, Snapshot
from conformance.observation.tokens import STOP_TOKEN, Tokens
from conformance.probes import failures, request_tables
from conformance.probes.outputs import OutputProbe
from conformance.trace.ops import OP_NAMES, Add, Op, as_call

# Two are enough to tell a near tie from a wrong token.
LOGPROBS = 2


class Adapter(ABC):
    profile: Profile

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._outputs = OutputProbe(self.events)
        self._compiling: dict[str, list[str]] = {}  # the engine's names for each such request

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        self.events[:] = [called := self._called(op, tokens)]
        if type(called.op) is AddRequest:
            self._outputs.expect(called.op.facts.id, called.op.facts.outputs)
        try:
            self._call(op, tokens)
            snapshot = self._snapshot()
        except Exception as error:  # noqa: BLE001 - whatever vLLM raises is the observation
            failure = self._failure(error)
            # An input that was turned down before any probe fired leaves an engine fit to go on.
            is_input = isinstance(called.op, AddRequest | Append | MethodCalled)
            refused = is_input and is_silent(self.events) and failure.how != "exit"
            self.events.append(failure)
            return Observation(tuple(self.events), self._snapshot() if refused else None)
        # A worker's exception is reported when the worker is read, and not raised.
        is_sound = Failed not in map(type, self.events)
        return Observation(tuple(self.events), snapshot if is_sound else None)

    def turn_to(self, engine: int) -> "Adapter":
        """That one of several."""
        return self

    def recipe(self) -> Recipe | None:
        """Where the scheduler is V1's, and in this process."""
        return None

    def census(self) -> Census:
        """Only where the profile has `Feature.CENSUS`."""
        return {}

    def _called(self, op: Op, tokens: Tokens) -> Called:
        return Called(as_call(op), tokens)

    def _failure(self, error: Exception) -> Failed:
        return failures.failed(error)

    def _note_outputs(self, request_outputs: Iterable[Any]) -> None:
        self._outputs.note(request_outputs, self.profile.pools)

    @abstractmethod
    def reset(self) -> Snapshot: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _call(self, op: Op, tokens: Tokens) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    @abstractmethod
    def whole_snapshot(self) -> Snapshot: ...

    @abstractmethod
    def tables_holding(self, names: Collection[str]) -> request_tables.Tables: ...


def unhandled(op: Op) -> Unsupported:
    return Unsupported(f"this engine's adapter has no {OP_NAMES.get(type(op), op)} operation")


def sampling_arguments(
    add: Add, profile: Profile, vocabulary: int, late_stop: Callable[[int], dict[str, Any]]
) -> dict[str, Any]:
    """Greedy and deaf to the end-of-text token, so that the trace decides how a request ends."""
    arguments: dict[str, Any] = {
        "max_tokens": add.max_tokens,
        "ignore_eos": True,
        "detokenize": False,
    }
    if add.stops_at:
        if Feature.LATE_STOP in profile.features:
            arguments |= {"stop_token_ids": [STOP_TOKEN], **late_stop(add.stops_at)}
        else:
            arguments["stop_token_ids"] = list(range(vocabulary))
    logprobs = Feature.LOGPROBS in profile.features
    if add.n > 1:
        return {**arguments, "n": add.n, "temperature": 1.0, "seed": 0}
    return {**arguments, "temperature": 0.0, "logprobs": LOGPROBS if logprobs else None}
