"""Replay a trace: everything that it violates, and what that leads to."""

import time
from dataclasses import replace

from conformance import invariants
from conformance.engines import EngineError, EngineLost, StartCrashed
from conformance.findings.results import Aftermath, Finding, Replay, Result
from conformance.findings.timeline import Row
from conformance.findings.violations import Signature
from conformance.invariants import no_crash
from conformance.model import reach
from conformance.observation.profile import Setup
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.model_choice import choose_model
from conformance.run.run import Run, Sighting
from conformance.trace.errors import BadInput
from conformance.trace.model import Trace
from conformance.trace.ops import renamed
from conformance.trace.values import at

# Outside a transition, these are findings.
CRASHES = (EngineLost, StartCrashed)
# A trace that meets any other of these says nothing about the engine.
CANNOT_RUN = (BadInput, EngineError)
_AFTERMATH_SECONDS = 20.0


def start_for(engine: SupervisedEngine, trace: Trace) -> None:
    model, _ = choose_model(engine.build, None, trace.model)
    engine.start(Setup(model, trace.front, trace.engine))


def sighting_of(crash: EngineLost | StartCrashed) -> Sighting:
    return Sighting(no_crash.between_transitions(crash.during, crash.failure))


def finding_from(sighting: Sighting, trace: Trace, rows: tuple[Row, ...] = ()) -> Finding:
    return Finding(
        sighting.violation,
        trace,
        sighting.needs_drain,
        sighting.count,
        sighting.follows,
        timeline=rows[: sighting.transition + 1],
    )


def shows(engine: SupervisedEngine, trace: Trace, signature: Signature) -> bool:
    """Whether it has that finding, whatever else it has. May raise one of `CANNOT_RUN`."""
    try:
        start_for(engine, trace)
        run = Run(engine, go_on=True)
        for op in trace.ops:
            run.apply(op)
            if signature in run.sightings:
                return True
        run.drain(compare_outputs=signature.invariant == "output-isolation")
    except CRASHES as crash:
        return sighting_of(crash).violation.signature == signature
    return signature in run.sightings


def replay(
    engine: SupervisedEngine,
    trace: Trace,
    *,
    model: str | None = None,
    show_aftermath: bool = False,
) -> Replay:
    chosen, notes = choose_model(engine.build, model, trace.model)
    trace = replace(trace, model=chosen)
    result = Result(engine.build.version, engine.build.backend, chosen, notes=engine.notes + notes)
    try:
        start_for(engine, trace)
        profile, began = engine.profile, time.monotonic()
        run = Run(engine, go_on=True, timeline=True)
        for number, op in enumerate(trace.ops, 1):
            with at(f"ops: operation {number}"):
                run.apply(op)
        run.drain()
    except CRASHES as crash:
        result.findings.append(finding_from(sighting_of(crash), trace))
        return Replay(trace, result, (), {})
    result.findings += [finding_from(s, trace, tuple(run.rows)) for s in run.sightings.values()]
    result.transitions, result.seconds = run.transitions, time.monotonic() - began
    result.reached, result.skipped = dict(run.reached), invariants.skipped(profile)
    result.notes += [note for _, note in profile.altered]
    if run.reached[reach.ILLEGAL]:
        limit = profile.max_model_len
        result.notes.append(f"an input was empty or left no room in max_model_len ({limit})")
    if trace.expect and (lack := trace.expect.lack_on(engine.build.backend)):
        result.notes.append(lack)
    leaks = any(finding.signature[:2] == ("slot-count", "leaked") for finding in result.findings)
    aftermath = _aftermath(engine, trace) if leaks and show_aftermath else None
    return Replay(trace, result, tuple(run.rows), dict(profile.altered), aftermath)


def _aftermath(engine: SupervisedEngine, trace: Trace) -> Aftermath | None:
    """Repeat a trace that leaks, with new IDs each round, until the engine gives way."""
    run = Run(engine, go_on=True)
    deadline = time.monotonic() + _AFTERMATH_SECONDS
    held: list[tuple[int, ...]] = []
    while not run.stopped and time.monotonic() < deadline:
        for op in trace.ops:
            run.apply(renamed(op, lambda name: f"{len(held) + 1}:{name}"))
        run.settle()
        if not run.stopped:
            held.append(tuple(pool.held for pool in run.ledger.snapshot.pools))
        if len(held) > 2 and held[-1] == held[-3]:
            return None
    if not held:
        return None
    index = max(range(len(held[0])), key=lambda pool: held[-1][pool])
    pool = run.ledger.snapshot.pools[index]
    endings = [s.violation for s in run.sightings.values()]
    fatal = [v.message for v in endings if v.signature.invariant in ("no-crash", "progress")]
    return Aftermath(
        pool.name,
        pool.capacity,
        tuple(counts[index] for counts in held),
        fatal[0] if fatal else None,
    )
