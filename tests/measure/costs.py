"""What the harness costs. Times are CPU time, summed over its process and the engine's."""

import json
import pickle
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from conformance.observation.profile import Setup
from conformance.run.run import Run
from conformance.search.search import Plan, Search
from conformance.trace.ops import Abort, Add, Finish, Step
from tests.harness import IN_PROCESS, Counted, engine_on, known_on

VERSION, MODEL = "0.34.0", "jamba"
INSIDE = Path(__file__).with_name("inside.py")


def child_of(engine):
    return psutil.Process(engine._child.server_pid)


def cpu_seconds(engine):
    # The clock of another process, which is finer than its entry in /proc.
    host = time.clock_gettime((~child_of(engine).pid << 3) | 2)
    earlier_hosts = sum(child_of(engine).parent().cpu_times()[2:4])
    return time.process_time() + host + earlier_hosts


def megabytes(engine):
    return (psutil.Process().memory_info().rss + child_of(engine).memory_info().rss) / 1e6


class Metered:
    """Counts the time that an engine spends starting, and notes the calls made to it."""

    def __init__(self, engine):
        self._engine, self.starting, self.calls, self.waiting = engine, 0.0, [], 0.0

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def start(self, setup):
        began = cpu_seconds(self._engine)
        try:
            self._engine.start(setup)
        finally:
            self.starting += cpu_seconds(self._engine) - began

    def apply(self, *call):
        self.calls.append(call)
        began = time.process_time()
        seen = self._engine.apply(*call)
        self.waiting += time.process_time() - began
        return seen


def overhead(backend, examples):
    """Seconds by stage, for one search and then for its operations again."""
    seconds = Counter()
    with engine_on(VERSION, backend) as engine, tempfile.TemporaryDirectory() as folder:
        metered = Metered(engine)
        search = Counted(
            metered, Plan(MODEL, 3600, 1, known=known_on(VERSION), **IN_PROCESS), examples
        )
        began = cpu_seconds(engine)
        searched = search.run().transitions
        each = (cpu_seconds(engine) - began - metered.starting) / searched
        by_setup = {}
        for setup, ops in search.operations:
            by_setup.setdefault(repr(setup), (setup, []))[1].append(ops)
        for setup, traces in by_setup.values():
            recorded = [calls for ops in traces if (calls := _checked(engine, setup, ops, seconds))]
            engine.start(setup)
            Path(folder, "operations").write_bytes(pickle.dumps(recorded))
            engine._call("patch", f"{INSIDE}::time_stages {folder}")
            seconds.update(json.loads(Path(folder, "seconds").read_text()))
    return {**seconds, "search": each * seconds["transitions"]}


def _checked(engine, setup, ops, seconds):
    engine.start(setup)
    metered = Metered(engine)
    run = Run(metered)
    began, ours = cpu_seconds(engine), time.process_time()
    for op in ops:
        run.apply(op)
    run.settle()
    if run.stopped:
        return None
    seconds["checks"] += time.process_time() - ours - metered.waiting
    seconds["checked"] += cpu_seconds(engine) - began
    seconds["transitions"] += run.transitions
    return metered.calls


def by_trace_length(rounds):
    settings = {"block_size": 4, "max_model_len": 64, "num_gpu_blocks_override": 64}
    with engine_on(VERSION, "sim") as engine:
        engine.start(Setup(MODEL, "sync", {**settings, "max_num_seqs": 4}))
        run, began = Run(engine, go_on=True, timeline=True), cpu_seconds(engine)
        for number in range(rounds):
            kept, dropped = f"a{number}", f"b{number}"
            for op in (Add(kept, 9, 6), Add(dropped, 17, 9), Step(2), Abort(dropped), Finish(kept)):
                run.apply(op)
        assert not run.sightings
        return run.transitions, (cpu_seconds(engine) - began) / run.transitions, megabytes(engine)


def by_run_time(seconds):
    """One search, as it stood at a tenth of its time and at its end."""
    marks, peak = {}, 0.0
    with engine_on(VERSION, "sim") as engine:
        metered = Metered(engine)
        metered.apply = engine.apply

        def note(search):
            nonlocal peak
            peak, done = max(peak, megabytes(engine)), search.result
            each = (cpu_seconds(engine) - began - metered.starting) / done.transitions
            marks[done.seconds > seconds / 10] = (done.transitions, each, peak)

        began = cpu_seconds(engine)
        Search(metered, Plan(MODEL, seconds, 1, known=known_on(VERSION), **IN_PROCESS), note).run()
    return marks[False], marks[True]
