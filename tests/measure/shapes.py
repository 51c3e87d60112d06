"""What a server's shapes of engine cost, and that they catch what only they can."""

import time
from math import inf

from conformance.run.replay import replay
from conformance.search.search import Plan, Search
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Step
from tests.faults.catalog import SERVER_FAULTS, patch_for
from tests.harness import IN_PROCESS, engine_on, hunt, known_on

VERSION, MODEL = "0.35.0", "nemotron-h"
TWO_WORKERS = {"tensor_parallel_size": 2}
SHAPES = {
    "in one process": IN_PROCESS,
    "async front, with a core process": {**IN_PROCESS, "front": "async"},
    "two tensor-parallel workers": {"front": "sync", "pinned": TWO_WORKERS},
    "two pipeline stages": {"front": "sync", "pinned": {"pipeline_parallel_size": 2}},
}


def measure():
    with engine_on(VERSION, "sim") as engine:
        return {
            "speeds": {name: _speed(engine, shape) for name, shape in SHAPES.items()},
            "faults": {name: _catch(engine, name) for name in SERVER_FAULTS},
            "killed": _killed_worker(engine),
        }


def _speed(engine, shape):
    result = Search(engine, Plan(MODEL, 15, 1, known=known_on(VERSION), **shape)).run()
    return result.transitions / result.seconds


def _catch(engine, name):
    """Search time with nothing pinned, operations, and how many of ten replays fail."""
    engine.patch(patch_for(name))
    invariant = SERVER_FAULTS[name][0].invariant
    quarry = {name: lambda finding: finding.signature.invariant == invariant}
    caught = hunt(engine, MODEL, 1, inf, quarry, seconds=120, known=known_on(VERSION))
    if not (finding := caught.get(name)):
        return None
    failed = 0
    for _ in range(10):
        engine._new_server()
        engine.patch(patch_for(name))
        again = replay(engine, finding.trace).result.findings
        failed += finding.signature in [each.signature for each in again]
    return finding.first_seen_s, len(finding.trace.ops), failed


def _killed_worker(engine):
    """Seconds to the finding, the engine's start included."""
    engine.patch(patch_for("worker-killed-in-step"))
    began = time.monotonic()
    (finding,) = replay(
        engine, Trace((Add("a", 3, 4), Step()), TWO_WORKERS, MODEL, "async")
    ).result.findings
    assert finding.signature[:2] == ("no-crash", "exit")
    return time.monotonic() - began
