"""Find out how much a finding matters: change one circumstance at a time, and replay."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from conformance.findings.impact import Caller, Harm, Impact
from conformance.findings.results import Finding
from conformance.findings.violations import Signature
from conformance.invariants import output_isolation
from conformance.observation.profile import Feature
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import beside
from conformance.run.remote import RemoteRun, run_alone
from conformance.run.replay import CANNOT_RUN, start_for
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Finish, Op, ResetPrefixCache, Step
from conformance.triage.lift import Lifter, NotTried
from conformance.triage.needs import PRESSURE, SIZES, still_shows

# Written by the measurement of the fixtures' impact.
OF_FIXTURES = Path(__file__).with_name("fixture_impact.json")

_HARMS: dict[str, Harm] = {
    "state-provenance": "wrong output",
    "output-isolation": "wrong output",
    "no-crash": "crash",
    "progress": "stall",
    "slot-count": "leak",
    "bounded-hold": "leak",
    "finished-id-delivery": "leak",
    "request-records": "leak",
}
_HARMS_BY_KIND: dict[str, Harm] = {
    "wrong-token": "wrong output",
    "wrong-vectors": "wrong output",
    "never-reported": "stall",
    "raised": "crash",
}
_RESET = "reset_prefix_cache"
_MOST_CROWDING = 200
_OF_THE_MODEL = {*SIZES, "hf_overrides", "runner", "enable_prompt_embeds"}
# vLLM's server has these only among its development routes.
_OF_ADMINISTRATORS = {_RESET, "pause", "resume"}
_OF_SESSIONS = {"add.resumable", "append"}


@cache
def impact_of_fixture(name: str) -> Impact | None:
    measured = json.loads(OF_FIXTURES.read_text()).get(name)
    return Impact(**measured) if measured else None


def harm_of(signature: Signature) -> Harm:
    if signature.kind == "never-reported" and signature.cause.startswith("a send"):
        # Its request has been answered, and only blocks wait.
        return "leak"
    return _HARMS_BY_KIND.get(signature.kind) or _HARMS.get(signature.invariant, "bookkeeping")


def weigh(engine: SupervisedEngine, finding: Finding, seconds: float) -> Trace | None:
    """Set its impact, given its needs. Returns it at sizes that CUDA accepts, if that can be."""
    trace, signature, deadline = finding.trace, finding.signature, time.monotonic() + seconds
    impact, on_cuda = Impact(harm_of(signature)), None
    if finding.needs is not None:
        caller = _caller(engine, trace, signature, set(finding.needs))
        impact = impact._replace(caller=caller, roomy_pool=PRESSURE not in finding.needs)
    if engine.build.backend != "gpu" and "kv_offloading_size" in trace.engine:
        with engine.copying_at_once():
            impact = impact._replace(instant_copies=still_shows(engine, trace, signature))
    with suppress(NotTried):
        lifter = Lifter(engine, trace, signature, deadline)
        on_cuda = lifter.to_cuda()
        impact = impact._replace(cuda_sizes=bool(on_cuda))
        full = lifter.to_full_size() if on_cuda else None
        impact = impact._replace(full_size=bool(full))
        if full and impact.harm == "wrong output":
            impact = impact._replace(logprob_shift=logprob_shift(engine, full))
    finding.impact = impact
    return on_cuda


def _caller(
    engine: SupervisedEngine, trace: Trace, signature: Signature, needs: set[str]
) -> Caller:
    if _RESET in needs and _shows_by_traffic(engine, trace, signature):
        needs = needs - {_RESET}
    if needs & _OF_ADMINISTRATORS:
        return "administrator"
    if needs & _OF_SESSIONS:
        return "Python code"
    if "delay_messages" in needs:
        return "network"
    # V0's server aborts by ID when its client hangs up. V1's does something else.
    # A proxy in front of two engines passes a hang-up on to both.
    if "abort" not in needs or "add.prefill" in needs or not engine.build.has_core_process:
        return "HTTP client"
    ops = tuple(
        replace(op, hang_up=True, mid_step=False) if isinstance(op, Abort) else op
        for op in trace.ops
    )
    hangs_up = replace(trace, front="async", ops=ops)
    return "HTTP client" if still_shows(engine, hangs_up, signature) else "Python code"


def _shows_by_traffic(engine: SupervisedEngine, trace: Trace, signature: Signature) -> bool:
    """A plain reset may only be a short way to do what other requests do: push prefixes out."""
    if ResetPrefixCache() not in trace.ops:
        return False
    with suppress(*CANNOT_RUN):
        start_for(engine, trace)
        profile, ops = engine.profile, list[Op]()
        for op in trace.ops:
            if op != ResetPrefixCache():
                ops.append(op)
                continue
            for _ in range(min(profile.blocks, _MOST_CROWDING)):
                name = f"crowd {len(ops)}"
                ops += [Add(name, profile.block_size + 1, 1), Finish(name), Step(4)]
        return still_shows(engine, replace(trace, ops=tuple(ops)), signature)
    return False


def logprob_shift(engine: SupervisedEngine, trace: Trace) -> float | None:
    """Against each request alone, on an engine with no feature that could be at fault."""
    with suppress(*CANNOT_RUN):
        start_for(engine, trace)
        if not engine.profile.features >= {Feature.LOGPROBS, Feature.TRUE_STATE}:
            return None
        run = RemoteRun(engine, go_on=True)
        run.play(trace.ops)
        run.settle()
        requests = run.call(beside.comparable) or ()
        kept = {name: trace.engine[name] for name in trace.engine.keys() & _OF_THE_MODEL}
        plain = {**kept, "enable_prefix_caching": False}
        start_for(engine, replace(trace, front="sync", engine=plain))
        shifts = [
            output_isolation.greatest_shift(request.output, alone)
            for request in requests
            if (alone := run_alone(engine, request)[0])
        ]
        return round(max(shifts), 4) if shifts else None
    return None
