"""The public Python API. Whatever its page in docs/ does not describe is private."""

import unittest
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import hypothesis

from conformance.errors import BadInput, EngineError
from conformance.extensions import ADDED
from conformance.process.supervisor.supervised import (
    SupervisedEngine,
    Target,
    patch_from_environment,
)
from conformance.releases import choice
from conformance.releases.catalog import Release
from conformance.run import replay as _replay
from conformance.run.model_choice import choose_model
from conformance.run.plugin_invariants import Transition
from conformance.search import moves, native, own_invariants
from conformance.search.client import Client
from conformance.search.examples import RULES_IN_AN_EXAMPLE, GeneratedRun
from conformance.search.machine import Lifecycle
from conformance.trace import values
from conformance.trace.fixtures import find_trace
from conformance.trace.model import BACKENDS, Settings
from conformance.trace.read import read_op, read_trace
from conformance.trace.settings import parse_settings
from conformance.triage.known import known_for, read_known
from conformance.triage.replays import judge

__all__ = [
    "BadInput",
    "EngineError",
    "Finding",
    "Machine",
    "TestCase",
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
    """Replay a trace file or a shipped fixture, and return every finding."""
    backend = _backend(backend)
    model = None if model is None else values.model(model)
    asked = None if vllm is None else choice.named(vllm)
    read = read_trace(find_trace(str(trace)), choice.extra_settings(asked))
    release = choice.choose_for_trace(asked, model, read)
    with _engine(release, backend) as engine:
        done = _replay.replay(engine, read, model=model)
        judge(engine, done, known_for(engine.build.version), done.result.findings)
    return [
        Finding(*f.signature, f.violation.severity, f.violation.message, f.known_as is not None)
        for f in done.result.findings
    ]


def invariant(name: str) -> Callable[[_Check], _Check]:
    """Register a check that runs after each transition and yields (kind, message) pairs."""
    if not values.OWN_INVARIANT.fullmatch(name):
        raise BadInput(f"an invariant of your own is named like 'x-my-rule', not {name!r}")

    def add(check: _Check) -> _Check:
        ADDED.invariants[name] = check
        return check

    return add


class Machine(Lifecycle):
    """The built-in rules. A subclass adds its own with Hypothesis's `@rule`."""

    _run: GeneratedRun

    @property
    def block_size(self) -> int:
        return self._run.profile.block_size

    @property
    def max_model_len(self) -> int:
        return self._run.profile.max_model_len

    def new_id(self) -> str:
        return self._run.new_id()

    def live_ids(self) -> list[str]:
        return self._run.call(partial(moves.play, Client.live_ids, ())) or []

    def do(self, op: str, **fields: object) -> None:
        """Apply one operation of the trace format. It is skipped if the engine lacks it."""
        self._run.queue(partial(moves.play, Client.do, (read_op({"op": op, **fields}),)))

    def check_invariants(self, *args: Any, **kwargs: Any) -> None:
        """Hypothesis calls this after each rule."""
        try:
            super().check_invariants(*args, **kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        except own_invariants.FAILURES as failure:
            self._run.fail(own_invariants.violation_of(type(self), failure))


class TestCase(unittest.TestCase):
    """Runs the machine as a Hypothesis test. A subclass overrides the attributes below."""

    __test__ = False

    vllm: str | None = None
    model: str | None = None
    backend = "auto"
    engine: ClassVar[Mapping[str, object]] = {}
    engines = 3
    known: str | PathLike[str] | None = None
    machine: type[Machine] | None = None
    seed: int | None = None
    settings = hypothesis.settings(
        max_examples=30,
        stateful_step_count=RULES_IN_AN_EXAMPLE,
        report_multiple_bugs=False,
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__test__ = vars(cls).get("__test__", True)

    def runTest(self) -> None:
        if type(self) is TestCase:
            self.skipTest("only a subclass says which vLLM to test")
        if self.engines < 1:
            raise BadInput(f"engines: must be at least 1, got {self.engines}")
        model = None if self.model is None else values.model(self.model)
        asked = None if self.vllm is None else choice.named(self.vllm)
        pinned = parse_settings(dict(self.engine), choice.extra_settings(asked))
        entries = read_known(Path(self.known)) if self.known else ()
        release = choice.choose_for_all(asked, (model,) if model else ())
        with _engine(release, self.backend) as engine:
            excuses = native.Excuses(engine, known_for(engine.build.version, entries), None)
            self._run_on(engine, model, pinned, excuses)

    def _run_on(
        self, engine: SupervisedEngine, model: str | None, pinned: Settings, excuses: native.Excuses
    ) -> None:
        machine = self.machine or ADDED.machine or Machine
        chosen, _ = choose_model(engine.build, model)
        # Engine calls are slow, so Hypothesis's deadline and health checks never apply.
        settings = hypothesis.settings(
            self.settings, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        for place, setup in enumerate(native.setups(engine, chosen, pinned, self.engines), 1):
            name = f"{type(self).__name__}_on_engine_{place}"
            native.run_natively(machine, name, engine, setup, excuses, settings, self.seed)


def _engine(release: Release | None, backend: str) -> SupervisedEngine:
    backend = choice.backend_for(release, _backend(backend), lambda _: None)
    target = Target(backend, patch=patch_from_environment())
    return SupervisedEngine(choice.target_for(release, target, lambda _: None))


def _backend(given: str) -> str:
    return values.choice(given, "backend", ("auto", *BACKENDS))


def use_machine(machine: _Machine) -> _Machine:
    """Search with this subclass of `Machine`."""
    ADDED.machine = machine
    ADDED.check_machine = lambda run: own_invariants.on_plain_machine(machine, Machine(run))
    return machine


def use_worker_probe(class_name: str) -> None:
    """Read each V1 worker's slots through this class: `FILE.py:Class` or `module:Class`."""
    ADDED.worker_probe = class_name
