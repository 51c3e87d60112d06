"""Run the machine as Hypothesis users do: it raises, and Hypothesis shrinks and remembers that."""

import sys
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from conformance.check.violations import Signature
from conformance.drive.setup import Setup
from conformance.errors import SettingsRefused, SettingUnsupported
from conformance.printable import printable
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.search import seeded
from conformance.search.examples import GeneratedRun
from conformance.search.settings import draw_settings, first_settings
from conformance.trace.model import Settings, Trace
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import Judge
from conformance.triage.known import Known

_DRAWS = 40


def setups(engine: SupervisedEngine, model: str, pinned: Settings, number: int) -> Iterator[Setup]:
    """The same every time, since a stored example is for the engine that it failed on."""
    try:
        engine.start(first := Setup(model, "sync", first_settings(engine.build) | pinned))
    except SettingsRefused:
        engine.start(first := Setup(model, "sync", pinned))
    profile = engine.profile
    for place in range(number):
        random, chosen = Random(place), first
        for _ in range(_DRAWS):
            settings = draw_settings(
                random, engine.build, profile, pinned, "any" if place % 2 else "tight"
            )
            try:
                engine.start(drawn := first._replace(settings=settings))
            except (SettingsRefused, SettingUnsupported):
                continue
            chosen = drawn
            break
        yield chosen


class Excuses:
    """Which sightings do not fail a test."""

    def __init__(self, engine: SupervisedEngine, known: Known, baseline: Baseline | None) -> None:
        self._engine, self._known, self._baseline = engine, known, baseline
        self._judge = Judge(engine, known)

    def __call__(self, signature: Signature, trace: Trace) -> bool:
        if signature in self._known.accepted:
            return True
        with self._engine.throwaway():
            ruling = self._judge.rule(signature, trace, tries_needs=False)
        base = self._baseline
        is_there = base.has(ruling.trace, signature, ruling.outlived) if base else None
        return bool(ruling.known_as) if is_there is None else is_there


def run_natively(
    machine: type[Any],
    name: str,
    engine: SupervisedEngine,
    setup: Setup,
    is_excused: Callable[[Signature, Trace], bool],
    settings: hypothesis.settings,
    seed: int | None,
) -> None:
    """Hypothesis stores the examples that fail under `name`."""

    class Raising(machine):
        def __init__(self) -> None:
            engine.start(setup)
            super().__init__(GeneratedRun(engine))
            self._handling, self._is_over = sys.exception(), False

        def check_invariants(self, *args: Any, **kwargs: Any) -> None:
            super().check_invariants(*args, **kwargs)
            self._run.call()
            self._raise_what_is_new()

        def teardown(self) -> None:
            super().teardown()
            if sys.exception() is self._handling:
                self._run.drain()
                self._raise_what_is_new()

        def _raise_what_is_new(self) -> None:
            if self._is_over or not self._run.stopped:
                return
            # Judging takes the engine.
            self._is_over = self._run.is_held_back = True
            for signature, sighting in self._run.sightings.items():
                trace = Trace(sighting.ops, setup.settings, setup.model, setup.front)
                is_root_error = sighting.violation.severity == "error" and not sighting.follows
                if is_root_error and not is_excused(signature, trace):
                    failure = AssertionError(
                        printable(f"{signature.invariant}: {sighting.violation.message}")
                    )
                    failure.add_note(printable("Signature: {}: {}; {}".format(*signature)))
                    failure.add_note(f"To replay it, save this as a trace:\n{dumps(trace)}")
                    raise failure

    # With no source to be found, the name is the key in Hypothesis's database.
    named = type(name, (Raising,), {"__module__": __name__})
    if seed is not None:
        settings = hypothesis.settings(settings, backend=seeded.BACKEND)
        # The shrinker makes random choices of its own.
        named = hypothesis.seed(seed)(named)
    with seeded.drawing_from(Random(seed)):
        run_state_machine_as_test(named, settings=settings)
