"""`vllm-conformance replay`: run traces, and list every invariant that they violate."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from conformance.cli import BAD_INPUT, FOUND, NO_ENGINE
from conformance.cli.flags import EngineFlags, parsed
from conformance.cli.output import say, show
from conformance.cli.report import annotate
from conformance.cli.workloads import Workloads
from conformance.deployment.resolve import Deployment
from conformance.drive.observable import refuse_unobservable
from conformance.drive.served import FEATURES
from conformance.errors import BadInput, EngineError, SettingsRefused
from conformance.findings.results import Replay, Status
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.releases import choice
from conformance.releases.catalog import Release
from conformance.report import json_result, text
from conformance.run.fronts import fronts_differ
from conformance.run.replay import replay
from conformance.trace import values
from conformance.trace.fixtures import find_traces
from conformance.trace.log_files import is_log
from conformance.trace.model import ENGINE_FRONTS, FRONTS, Trace
from conformance.trace.read import read_trace
from conformance.trace.settings import parse_assignments
from conformance.triage import replays as triage
from conformance.triage.baseline import Baseline
from conformance.triage.proofs import Proofs


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    front = parsed("--front", options.front, lambda f: values.choice(f, "front", (*FRONTS, "both")))
    with values.at("--engine"):
        pinned = parse_assignments(options.engine, flags.extra_settings)
    paths = [path for given in options.traces for path in find_traces(given)]
    logs = Workloads(options, [path for path in paths if is_log(path)])
    read = [(p, Trace(()) if is_log(p) else read_trace(p, flags.extra_settings)) for p in paths]
    deployment = flags.deployment()
    by_engine: dict[tuple[Release | None, str], list[tuple[Path, Trace]]] = {}
    for path, trace in read:
        trace = _as_deployed(trace, deployment, is_log(path)) if deployment else trace
        trace = replace(trace, engine=trace.engine | pinned)
        refuse_unobservable(trace.engine)
        release = choice.choose_for_trace(flags.vllm, flags.model, trace)
        backend = flags.backend_to_run([flags.model or trace.model], trace.engine)
        by_engine.setdefault((release, backend), []).append((path, trace))

    replays: list[Replay] = []
    statuses = [0]
    is_whole = False
    try:
        for (release, backend), traces in by_engine.items():
            with _reporting_errors(statuses), ExitStack() as stack:
                engine = stack.enter_context(flags.engine(release, "sim" * (backend == "sim")))
                baseline = None
                if flags.baseline:
                    target = choice.baseline_for(flags.baseline, engine, say)
                    baseline = stack.enter_context(Baseline(target, engine))
                proofs = Proofs(engine, flags.known(engine), baseline)
                for path, trace in traces:
                    with _reporting_errors(statuses, f"{path}: "):
                        for done in (
                            _replays_of_log(engine, baseline, flags, logs, path, trace, front)
                            if is_log(path)
                            else _replays(engine, baseline, flags, path, trace, front)
                        ):
                            proofs.prove_for(done)
                            if not options.json:
                                show(("\n" if replays else "") + text.describe_replay(done))
                            annotate(done.result.findings, options.strict)
                            replays.append(done)
        is_whole = not any(statuses)
    finally:
        fails = any(done.fails(options.strict) for done in replays)
        is_blind = not fails and any(done.result.unproven for done in replays)
        verdict = Status.FAILED if fails else Status.PASSED
        verdict = Status.INCOMPLETE if is_blind or not is_whole else verdict
        if options.json and replays:
            show(json_result.replays_json(replays, verdict))
    return max(statuses) or (FOUND if fails else NO_ENGINE if is_blind else 0)


@contextmanager
def _reporting_errors(statuses: list[int], where: str = "") -> Iterator[None]:
    """Report an error and go on, so that the other traces and releases still run."""
    try:
        yield
    except (BadInput, EngineError) as error:
        say(f"error: {where}{error}")
        statuses.append(BAD_INPUT if isinstance(error, BadInput) else NO_ENGINE)


def _as_deployed(trace: Trace, deployment: Deployment, is_full_size: bool) -> Trace:
    if is_full_size:
        return replace(trace, model=deployment.model, engine=deployment.settings)
    sizes = {name: value for name, value in trace.engine.items() if name not in FEATURES}
    return replace(trace, model=deployment.preset, engine=sizes | deployment.features)


def _replays_of_log(
    engine: SupervisedEngine,
    baseline: Baseline | None,
    flags: EngineFlags,
    logs: Workloads,
    path: Path,
    trace: Trace,
    front: str | None,
) -> Iterator[Replay]:
    for each in ENGINE_FRONTS if front == "both" else (front or trace.front,):
        done = logs.replay(engine, path, replace(trace, model=flags.model or trace.model), each)
        for finding in done.result.findings:
            alone = replace(done, trace=finding.trace)
            triage.judge(engine, alone, flags.known(engine), [finding])
            if baseline:
                baseline.place(finding)
        triage.locate_all(engine, done, baseline)
        logs.save(done)
        yield done


def _replays(
    engine: SupervisedEngine,
    baseline: Baseline | None,
    flags: EngineFlags,
    path: Path,
    trace: Trace,
    front: str | None,
) -> Iterator[Replay]:
    first = None
    for each in ENGINE_FRONTS if front == "both" else (front or trace.front,):
        on_front = replace(trace, front=each)
        try:
            done = replay(
                engine, on_front, model=flags.model, show_aftermath=True, every_row=front == "both"
            )
        except SettingsRefused as refusal:
            if not baseline:
                raise
            done = triage.of_refusal(baseline, engine, on_front, refusal)
        else:
            triage.judge(engine, done, flags.known(engine), done.result.findings)
            triage.weigh_new(engine, done)
            if baseline:
                triage.compare(baseline, done, path.stem)
            triage.locate_all(engine, done, baseline)
        done.path = path
        for finding in done.result.findings:
            finding.path = path
        done.disagreement = fronts_differ(first, done) if first else None
        first = done
        yield done
