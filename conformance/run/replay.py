"""Replay a trace: everything that it violates, and what that leads to."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from conformance.check import invariants
from conformance.check.invariants import no_crash
from conformance.check.violations import Signature
from conformance.drive.setup import Setup
from conformance.errors import BadInput, EngineError, EngineLost, StartCrashed
from conformance.findings.results import Aftermath, Finding, Replay, Result
from conformance.findings.timeline import Row
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server, situations, timeline
from conformance.run.budget import Budget
from conformance.run.model_choice import choose_model
from conformance.run.record import Sighting
from conformance.run.remote import RemoteRun
from conformance.trace.model import Trace
from conformance.trace.ops import renamed

# Outside a transition, these are findings.
CRASHES = (EngineLost, StartCrashed)
# A trace that meets any other of these says nothing about the engine.
CANNOT_RUN = (BadInput, EngineError)
_AFTERMATH_SECONDS = 20.0
_MOST_SUBJECTS = 8


def start_for(engine: SupervisedEngine, trace: Trace) -> None:
    model, _ = choose_model(engine.build, None, trace.model)
    engine.start(Setup(model, trace.front, trace.engine))


def sighting_of(crash: EngineLost | StartCrashed) -> Sighting:
    return Sighting(no_crash.between_transitions(crash.during, crash.failure))


def finding_from(sighting: Sighting, trace: Trace, rows: Sequence[Row] = ()) -> Finding:
    return Finding(
        sighting.violation,
        trace,
        sighting.needs_drain,
        sighting.count,
        sighting.follows,
        timeline=_rows_up_to(sighting, rows),
    )


def _rows_up_to(sighting: Sighting, rows: Sequence[Row]) -> tuple[Row, ...]:
    return tuple(rows[: sighting.transition + 1]) if sighting.transition < len(rows) else ()


def add_timelines(
    engine: SupervisedEngine, trace: Trace, findings: Sequence[Finding], last: int
) -> None:
    """Replay for the rows of these findings, which showed by the transition `last`."""
    subjects = [label for each in findings for label in each.violation.requests[:_MOST_SUBJECTS]]
    rows = partial(timeline.leading_to, last, tuple(dict.fromkeys(subjects)))
    with suppress(*CANNOT_RUN):
        start_for(engine, trace)
        run = RemoteRun(engine, go_on=True, rows=rows)
        run.play(trace.ops, until=findings[-1].signature)
        if any(finding.signature not in run.sightings for finding in findings):
            run.drain({each.signature.invariant for each in findings})
        for finding in findings:
            if sighting := run.sightings.get(finding.signature):
                finding.timeline = _rows_up_to(sighting, run.rows)


def shows(
    engine: SupervisedEngine, trace: Trace, signature: Signature, *, as_first: bool = False
) -> bool:
    """Whether it has that finding, whatever else it has. May raise one of `CANNOT_RUN`.

    With `as_first`, not where one of its requests has met another error before.
    """
    sighting = sightings_until(engine, trace, signature).get(signature)
    return sighting is not None and not (as_first and sighting.is_after_error)


def sightings_until(
    engine: SupervisedEngine, trace: Trace, signature: Signature
) -> dict[Signature, Sighting]:
    try:
        start_for(engine, trace)
        run = RemoteRun(engine, go_on=True)
        run.play(trace.ops, until=signature)
        if signature not in run.sightings:
            run.drain({signature.invariant})
    except CRASHES as crash:
        sighting = sighting_of(crash)
        return {sighting.violation.signature: sighting}
    return run.sightings


def replay(
    engine: SupervisedEngine,
    trace: Trace,
    *,
    model: str | None = None,
    show_aftermath: bool = False,
    every_row: bool = False,
) -> Replay:
    """Its own timeline is whole only with `every_row`, or for a short trace. Each finding's is."""
    chosen, notes = choose_model(engine.build, model, trace.model)
    trace = replace(trace, model=chosen)
    result = Result(engine.build.version, engine.build.backend, chosen, notes=engine.notes + notes)
    try:
        start_for(engine, trace)
        profile, began = engine.profile, time.monotonic()
        rows = timeline.to_the_end if every_row else timeline.while_small
        run = RemoteRun(engine, go_on=True, rows=rows)
        try:
            run.play(trace.ops)
        except BadInput as error:
            raise BadInput(f"ops: operation {len(run.ops)}: {error}") from None
        run.drain()
    except CRASHES as crash:
        result.findings.append(finding_from(sighting_of(crash), trace))
        return Replay(trace, result, (), {})
    result.findings += [finding_from(s, trace, run.rows) for s in run.sightings.values()]
    result.transitions, result.seconds = run.transitions, time.monotonic() - began
    result.reached, result.skipped = dict(run.reached), invariants.skipped(profile)
    result.notes += [note for _, note in profile.altered]
    if run.reached[situations.ILLEGAL]:
        limit = profile.max_model_len
        result.notes.append(f"an input was empty or left no room in max_model_len ({limit})")
    if trace.expect and (lack := trace.expect.lack_on(engine.build.backend)):
        result.notes.append(lack)
    places = [run.sightings[finding.signature].transition for finding in result.findings]
    if late := [f for f, at in zip(result.findings, places, strict=True) if at >= len(run.rows)]:
        add_timelines(engine, trace, late, max(places))
    leaks = any(finding.signature[:2] == ("slot-count", "leaked") for finding in result.findings)
    aftermath = _aftermath(engine, trace) if leaks and show_aftermath else None
    return Replay(trace, result, tuple(run.rows), dict(profile.altered), aftermath)


def _aftermath(engine: SupervisedEngine, trace: Trace) -> Aftermath | None:
    """Repeat a trace that leaks, with new IDs each round, until the engine gives way."""
    run = RemoteRun(engine, go_on=True)
    budget = Budget(engine, _AFTERMATH_SECONDS)
    held: list[tuple[int, ...]] = []
    while not run.stopped and not budget.is_spent:
        run.play(renamed(op, lambda name: f"{len(held) + 1}:{name}") for op in trace.ops)
        run.settle()
        if not run.stopped:
            pools = run.call(in_engine_server.held)
            held.append(tuple(count for _, count, _ in pools))
        if len(held) > 2 and held[-1] == held[-3]:
            return None
    if not held:
        return None
    index = max(range(len(held[0])), key=lambda pool: held[-1][pool])
    name, _, capacity = pools[index]
    endings = [s.violation for s in run.sightings.values()]
    fatal = [v.message for v in endings if v.signature.invariant in ("no-crash", "progress")]
    return Aftermath(
        name,
        capacity,
        tuple(counts[index] for counts in held),
        fatal[0] if fatal else None,
    )
