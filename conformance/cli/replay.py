"""`vllm-conformance replay`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from conformance.cli import BAD_INPUT, FOUND, NO_ENGINE
from conformance.cli.flags import EngineFlags, parsed
from conformance.cli.output import say, show
from conformance.engines import EngineError
from conformance.engines.observable import refuse_unobservable
from conformance.engines.supervised import SupervisedEngine
from conformance.findings import Replay
from conformance.fronts import fronts_differ
from conformance.releases import choice
from conformance.releases.catalog import Release
from conformance.replay import replay
from conformance.report import json_result, text
from conformance.trace import values
from conformance.trace.errors import BadInput
from conformance.trace.fixtures import find_traces
from conformance.trace.model import FRONTS, Trace
from conformance.trace.read import read_trace


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    front = parsed("--front", options.front, lambda f: values.choice(f, "front", (*FRONTS, "both")))
    by_release: dict[Release | None, list[tuple[Path, Trace]]] = {}
    for path in (path for given in options.traces for path in find_traces(given)):
        trace = read_trace(path, flags.extra_settings)
        refuse_unobservable(trace.engine)
        release = choice.choose_for_trace(flags.vllm, flags.model, trace)
        by_release.setdefault(release, []).append((path, trace))

    replays: list[Replay] = []
    statuses = [0]
    try:
        for release, traces in by_release.items():
            with _going_on(statuses), flags.engine(release) as engine:
                for path, trace in traces:
                    with _going_on(statuses, f"{path}: "):
                        for done in _replays(engine, flags, path, trace, front):
                            if not options.json:
                                show(("\n" if replays else "") + text.describe_replay(done))
                            replays.append(done)
    finally:
        if options.json and replays:
            show(json_result.replays_json(replays))
    status = max(statuses)
    failing = (f.fails(options.strict) for done in replays for f in done.result.findings)
    return status or (FOUND if any(failing) or any(done.disagreement for done in replays) else 0)


@contextmanager
def _going_on(statuses: list[int], where: str = "") -> Iterator[None]:
    """One trace or release that cannot run does not cost the others their results."""
    try:
        yield
    except (BadInput, EngineError) as error:
        say(f"error: {where}{error}")
        statuses.append(BAD_INPUT if isinstance(error, BadInput) else NO_ENGINE)


def _replays(
    engine: SupervisedEngine, flags: EngineFlags, path: Path, trace: Trace, front: str | None
) -> Iterator[Replay]:
    first = None
    for each in FRONTS if front == "both" else (front or trace.front,):
        done = replay(
            engine,
            replace(trace, front=each),
            model=flags.model,
            known=flags.known(engine),
            show_aftermath=True,
        )
        done.path = path
        for finding in done.result.findings:
            finding.path = path
        done.disagreement = fronts_differ(first, done) if first else None
        first = done
        yield done
