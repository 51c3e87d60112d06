"""Replay a log of real requests, a few at a time, and check every transition."""

import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from conformance.check import invariants
from conformance.check.caches import blocks_for_one
from conformance.drive.served import BLOCK
from conformance.drive.setup import Setup
from conformance.findings.results import Replay, Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server
from conformance.run.remote import RemoteRun
from conformance.run.replay import finding_from
from conformance.trace.model import PRESETS, Settings, Trace
from conformance.trace.ops import HASHED_TOKENS, Op
from conformance.trace.workload import Log

_POOL, _LENGTH = "num_gpu_blocks_override", "max_model_len"
_OPERATIONS_AT_ONCE = 20
_AS_SERVED: Settings = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}


class Load(NamedTuple):
    log: Log
    pool: float  # in requests of the model's length


def setup_for(
    engine: SupervisedEngine, model: str, front: str, given: Settings, load: Load
) -> Setup:
    """Large enough for the log, but for what is given."""
    settings = _AS_SERVED | {_LENGTH: load.log.longest}
    if model in PRESETS:
        positions = {"max_position_embeddings": given.get(_LENGTH, load.log.longest)}
        # A block that is larger than an ID's would hide hits.
        block = max(BLOCK, math.gcd(load.log.hash_tokens, HASHED_TOKENS))
        settings |= {"block_size": block, "hf_overrides": positions}
        settings["enable_prefix_caching"] = True
    settings |= given
    if _POOL not in settings:
        engine.start(Setup(model, "sync", settings))
        settings[_POOL] = 1 + round(blocks_for_one(engine.profile) * load.pool)
    return Setup(model, front, settings)


def replay_workload(engine: SupervisedEngine, setup: Setup, ops: Iterable[Op]) -> Replay:
    """It stops at its first error. A finding has all the operations up to it."""
    engine.start(setup)
    run, began, rest = RemoteRun(engine), time.monotonic(), iter(ops)
    some: Sequence[Op]
    while not run.stopped and (some := tuple(islice(rest, _OPERATIONS_AT_ONCE))):
        run.call(partial(in_engine_server.serve, ops=some))
    run.drain(experiments=())
    result = Result(engine.build.version, engine.build.backend, setup.model, notes=engine.notes)
    result.transitions, result.seconds = run.transitions, time.monotonic() - began
    result.reached, result.skipped = dict(run.reached), invariants.skipped(engine.profile)
    result.skipped.setdefault("output-isolation", "a workload's outputs are not kept")
    for seen in run.sightings.values():
        if not seen.follows:
            trace = Trace(seen.ops, setup.settings, setup.model, setup.front)
            result.findings.append(finding_from(seen, trace))
    return Replay(Trace((), setup.settings, setup.model, setup.front), result, (), {})
