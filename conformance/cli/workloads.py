"""The part of `vllm-conformance replay` that replays logs of requests."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from conformance.cli.flags import parsed
from conformance.cli.output import say
from conformance.findings.results import Replay
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.report import traces, wording
from conformance.run.model_choice import choose_model
from conformance.run.workload import Load, replay_workload, setup_for
from conformance.trace import values, workload
from conformance.trace.log_formats import BYTES_IN_A_TOKEN
from conformance.trace.log_units import MILLISECONDS_IN
from conformance.trace.model import Trace
from conformance.trace.read import MAX_LENGTH
from conformance.triage.shrink import shrink

_POOL, _LARGEST_POOL = 8.0, 10_000
_SHRINK_SECONDS = 120.0


def _how_read(log: workload.Log) -> str:
    how = f"the log was read as {log.form.name}, {wording.counted(log.requests, 'request')}"
    if log.form.prompts:
        how += f" at one a step, with a token for each {BYTES_IN_A_TOKEN} bytes of text"
    else:
        how += f" in {log.seconds:g} s"
    if not log.form.time_unit:
        how += f", with --time-unit {log.time_unit} and --hash-tokens {log.hash_tokens}"
    return how + (f"; {log.left_out} more had no prompt or no answer" if log.left_out else "")


class Workloads:
    def __init__(self, options: Namespace, paths: Iterable[Path]) -> None:
        """Validates every line of every log, before any engine starts."""
        self._aborts = parsed("--aborts", options.aborts, lambda v: values.number(v, 0, 1)) or 0.0
        self._seed = parsed("--seed", options.seed, lambda v: values.whole(v, 0)) or 0
        pool = parsed("--pool", options.pool, lambda v: values.number(v, 1, _LARGEST_POOL))
        size = parsed(
            "--hash-tokens", options.hash_tokens, lambda v: values.whole(v, 1, MAX_LENGTH)
        )
        unit = parsed(
            "--time-unit", options.time_unit, lambda v: values.choice(v, "unit", MILLISECONDS_IN)
        )
        self._loads = {p: Load(workload.survey(p, size, unit), pool or _POOL) for p in paths}
        self._out: Path = options.out

    def replay(self, engine: SupervisedEngine, path: Path, on: Trace, front: str) -> Replay:
        """`on` has the model and the settings that were asked for."""
        model, _ = choose_model(engine.build, on.model)
        load = self._loads[path]
        setup = setup_for(engine, model, front, on.engine, load)
        ops = workload.operations(load.log, self._aborts, self._seed)
        done = replay_workload(engine, setup, ops)
        done.path = path
        done.result.notes.append(_how_read(load.log))
        for finding in done.result.findings:
            say(f"Shrinking a {finding.signature.invariant} finding")
            shrink(engine, finding, setup.settings, _SHRINK_SECONDS, halves=True)
        return done

    def save(self, done: Replay) -> None:
        if done.result.findings:
            traces.prepare_folder(self._out)
            traces.Saver(self._out).save(done.result.findings)
