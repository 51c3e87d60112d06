"""The Python interface. docs/api.md describes it, and what it does not describe is private."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any, NamedTuple, TypeVar

from conformance.engines import EngineError
from conformance.extensions import ADDED
from conformance.invariants.added import Transition
from conformance.process.supervisor.supervised import (
    SupervisedEngine,
    Target,
    patch_from_environment,
)
from conformance.releases import choice
from conformance.run import replay as _replay
from conformance.search import own_invariants
from conformance.search.machine import Lifecycle
from conformance.trace import values
from conformance.trace.errors import BadInput
from conformance.trace.fixtures import find_trace
from conformance.trace.model import BACKENDS
from conformance.trace.read import read_op, read_trace
from conformance.triage.known import known_for
from conformance.triage.replays import judge

__all__ = [
    "BadInput",
    "EngineError",
    "Finding",
    "Machine",
    "Transition",
    "invariant",
    "replay",
    "use_machine",
    "use_worker_probe",
]

_Check = TypeVar("_Check", bound=Callable[[Transition], Iterable[tuple[str, str]] | None])
_Machine = TypeVar("_Machine", bound=type["Machine"])


class Finding(NamedTuple):
    invariant: str
    kind: str
    cause: str
    severity: str
    message: str
    known: bool


def replay(
    trace: str | PathLike[str],
    *,
    vllm: str | None = None,
    model: str | None = None,
    backend: str = "auto",
) -> list[Finding]:
    """Every invariant that a trace file, or the shipped fixture of that name, violates."""
    backend = values.choice(backend, "backend", ("auto", *BACKENDS))
    model = None if model is None else values.model(model)
    asked = None if vllm is None else choice.named(vllm)
    read = read_trace(find_trace(str(trace)), choice.extra_settings(asked))
    release = choice.choose_for_trace(asked, model, read)
    backend = choice.backend_for(release, backend, lambda _: None)
    target = Target(backend, patch=patch_from_environment())
    with SupervisedEngine(choice.target_for(release, target, lambda _: None)) as engine:
        done = _replay.replay(engine, read, model=model)
        judge(engine, done, known_for(engine.build.version), done.result.findings)
    return [
        Finding(*f.signature, f.violation.severity, f.violation.message, f.known_as is not None)
        for f in done.result.findings
    ]


def invariant(name: str) -> Callable[[_Check], _Check]:
    """Check this after every transition. It yields a kind and a message for each violation."""
    if not values.OWN_INVARIANT.fullmatch(name):
        raise BadInput(f"an invariant of your own is named like 'x-my-rule', not {name!r}")

    def add(check: _Check) -> _Check:
        ADDED.invariants[name] = check
        return check

    return add


class Machine(Lifecycle):
    """The built-in rules. A subclass adds its own with Hypothesis's `@rule`."""

    @property
    def block_size(self) -> int:
        return self._profile.block_size

    @property
    def max_model_len(self) -> int:
        return self._profile.max_model_len

    def new_id(self) -> str:
        return self._client.fresh_id()

    def live_ids(self) -> list[str]:
        return [call.add.id for call in self._client.calls()]

    def do(self, op: str, **fields: object) -> None:
        """One operation of the trace format. One that the engine lacks is left out."""
        self._client.do(read_op({"op": op, **fields}))

    def check_invariants(self, *args: Any, **kwargs: Any) -> None:
        """Hypothesis calls this after each rule."""
        try:
            super().check_invariants(*args, **kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        except own_invariants.FAILURES as failure:
            self._client.run.fail(own_invariants.violation_of(type(self), failure))


def use_machine(machine: _Machine) -> _Machine:
    """Search with this subclass of `Machine`."""
    ADDED.machine = machine
    ADDED.check_machine = lambda run: own_invariants.on_plain_machine(machine, Machine(run))
    return machine


def use_worker_probe(class_name: str) -> None:
    """Read each V1 worker's slots through this class: `FILE.py:Class` or `module:Class`."""
    ADDED.worker_probe = class_name
