"""What the harness costs. Times are CPU time, summed over its process and the engine's."""

import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

from conformance.drive.setup import Setup
from conformance.run.remote import RemoteRun
from conformance.run.run import Run
from conformance.search.search import Plan, Search
from conformance.trace.ops import Abort, Add, Finish, Step
from conformance.trace.read import read_trace
from tests import beside
from tests.harness import IN_PROCESS, Counted, engine_on, known_on, visit

VERSION, MODEL = "0.34.0", "jamba"
# The least of so many tries is taken, since a machine's noise only ever adds.
TRIES = 3
SMALL = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 4}


def server_of(engine):
    return psutil.Process(engine._child.server_pid)


def cpu_seconds(engine):
    """Ours and the engine server's, whose clock is finer and quicker to read than /proc."""
    return time.process_time() + time.clock_gettime((~engine._child.server_pid << 3) | 2)


def megabytes(engine):
    return (psutil.Process().memory_info().rss + server_of(engine).memory_info().rss) / 1e6


def overhead(backend, examples):
    """Seconds by stage, for one search and then for its operations again."""
    with engine_on(VERSION, backend) as engine:
        plan = Plan(MODEL, 3600, 1, known=known_on(VERSION), **IN_PROCESS)
        result = (search := Counted(engine, plan, examples)).run()
    seconds = _stages(backend, search.operations)
    return {**seconds, "search": result.seconds / result.transitions * seconds["transitions"]}


def overhead_of(path):
    """The same for a trace file, whose model may be a folder beside it."""
    trace = read_trace(Path(path))
    folder = Path(path).parent / trace.model
    model = str(folder) if folder.exists() else trace.model
    return _stages("sim", [(Setup(model, "sync", trace.engine), trace.ops)])


def _stages(backend, examples):
    seconds = Counter()
    # A whole trace is timed in one call, which must not pass for a hang.
    patient = partial(engine_on, VERSION, backend, hang_seconds=300)
    with patient() as engine, patient() as bare:
        bare.patch(f"{beside.__file__}::bare")
        for setup, ops in examples:
            engine.start(setup)
            bare.start(setup)
            if not (calls := visit(engine, beside.calls_of, ops)):
                continue
            tries = [
                {
                    "bare": visit(bare, beside.time_calls, calls),
                    "probed": visit(engine, beside.time_calls, calls),
                    "checked": _checked(engine, ops)[0],
                }
                for _ in range(TRIES)
            ]
            seconds.update({stage: min(each[stage] for each in tries) for stage in tries[0]})
            seconds["transitions"] += len(calls)
    return seconds


def _checked(engine, ops):
    run = RemoteRun(engine, go_on=True)
    began = cpu_seconds(engine)
    run.queue(partial(Run.play, ops=ops))
    run.settle()
    return cpu_seconds(engine) - began, run.transitions


def _rounds(rounds):
    for number in range(rounds):
        kept, dropped = f"a{number}", f"b{number}"
        yield from (Add(kept, 9, 6), Add(dropped, 17, 9), Step(2), Abort(dropped), Finish(kept))


def growth():
    """For each thing that grows: a transition's seconds at one size, and at ten times that."""
    cases = {
        "requests, one after another (6,000)": [(tuple(_rounds(n)), 64) for n in (300, 3000)],
        "requests, all at once (2,000)": [((Add("a", 4, 4, count=n),), 64) for n in (200, 2000)],
        "pool (2,560 blocks)": [(tuple(_rounds(300)), n) for n in (256, 2560)],
        "pool (50,000 blocks)": [(tuple(_rounds(300)), n) for n in (5000, 50_000)],
    }

    def each(ops, blocks):
        engine.start(Setup(MODEL, "sync", {**SMALL, "num_gpu_blocks_override": blocks}))
        seconds, transitions = _checked(engine, ops)
        return seconds / transitions

    def least(sizes):
        tries = [[each(*size) for size in sizes] for _ in range(2 * TRIES)]
        return list(map(min, zip(*tries, strict=True)))

    with engine_on(VERSION, "sim") as engine:
        return {name: least(sizes) for name, sizes in cases.items()}


def by_run_time(seconds):
    """One search, as it stood at a tenth of its time and at its end. By its own clock."""
    marks, peak = {}, 0.0
    with engine_on(VERSION, "sim") as engine:

        def note(search):
            nonlocal peak
            if search.activity != "searching":
                return
            peak, done = max(peak, megabytes(engine)), search.result
            each = done.seconds / done.transitions
            marks[done.seconds > seconds / 10] = (done.transitions, each, peak)

        Search(engine, Plan(MODEL, seconds, 1, known=known_on(VERSION), **IN_PROCESS), note).run()
    return marks[False], marks[True]
