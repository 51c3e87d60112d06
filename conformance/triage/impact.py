"""Find out how much a finding matters: change one circumstance at a time, and replay."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from conformance.bugs import records
from conformance.check.invariants import output_isolation
from conformance.check.violations import Signature
from conformance.drive.topology import is_paired
from conformance.findings.impact import Caller, Harm, Impact
from conformance.findings.results import Finding
from conformance.observation.calls import SEND
from conformance.observation.clients import Sent
from conformance.observation.profile import Feature
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server, situations
from conformance.run.budget import Budget
from conformance.run.experiments import run_alone
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, start_for
from conformance.trace.model import Trace
from conformance.trace.ops import (
    Abort,
    Add,
    Compile,
    Finish,
    Op,
    Read,
    Release,
    ResetPrefixCache,
    Step,
)
from conformance.triage.lift import Lifter, NotTried
from conformance.triage.needs import PRESSURE, SIZES, still_shows

_HARMS: dict[str, Harm] = {
    "state-provenance": "wrong output",
    "output-isolation": "wrong output",
    "setting-neutrality": "wrong output",
    "returns-to-rest": "leak",
    "no-crash": "crash",
    "progress": "stall",
    "slot-count": "leak",
    "bounded-hold": "leak",
    "finished-id-delivery": "leak",
    "request-records": "leak",
}
_HARMS_BY_KIND: dict[str, Harm] = {
    "wrong-token": "wrong output",
    "wrong-logprobs": "wrong output",
    "wrong-vectors": "wrong output",
    "never-reported": "stall",
    "raised": "crash",
    "server-error": "crash",
    "cut-off": "crash",
    "wrong-answer": "wrong output",
    "not-aborted": "leak",
}
_RESET = "reset_prefix_cache"
_MOST_CROWDING = 200
OF_THE_MODEL = {*SIZES, "hf_overrides", "runner", "enable_prompt_embeds"}
# vLLM's server has these only among its development routes.
_OF_ADMINISTRATORS = {_RESET, "pause", "resume", "call", "shut_down"}
_OF_SESSIONS = {"add.resumable", "append"}
# What a connector does, which no client decides.
_OF_ANOTHER_PARTY = {"add.remote", "add.unsure", "add.sends", "transfer", "fail_copy"}


def impact_of_fixture(name: str) -> Impact | None:
    measured = records.measured(name).get("impact")
    return Impact(**measured) if measured else None


def harm_of(signature: Signature) -> Harm:
    if signature.kind == "never-reported" and signature.cause.startswith("a send"):
        # Its request has been answered, and only blocks wait.
        return "leak"
    if signature.cause == "an error on arrival":
        # As on the sync front, where the add raises.
        return "crash"
    return _HARMS_BY_KIND.get(signature.kind) or _HARMS.get(signature.invariant, "bookkeeping")


def weigh(engine: SupervisedEngine, finding: Finding, seconds: float) -> Trace | None:
    """Set its impact, given its needs. Returns it at sizes that CUDA accepts, if that can be."""
    trace, signature, budget = finding.trace, finding.signature, Budget(engine, seconds)
    impact, on_cuda = Impact(harm_of(signature)), None
    if finding.needs is not None:
        caller = _caller(engine, trace, signature, set(finding.needs))
        impact = impact._replace(caller=caller, roomy_pool=PRESSURE not in finding.needs)
    if engine.build.backend != "gpu" and "kv_offloading_size" in trace.engine:
        with engine.copying_at_once():
            impact = impact._replace(instant_copies=still_shows(engine, trace, signature))
    with suppress(NotTried):
        lifter = Lifter(engine, trace, signature, budget)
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
) -> Caller | None:
    """Each label takes a replay. None if no replay has shown who can cause it."""
    if _RESET in needs and (crowded := _with_traffic_for_resets(engine, trace, signature)):
        trace, needs = crowded, needs - {_RESET}
    if needs & _OF_ADMINISTRATORS or signature.cause.startswith("start-up"):
        return "administrator"
    if needs & _OF_SESSIONS:
        return "Python code"
    waits = any(isinstance(op, Add) and op.held_at == SEND for op in trace.ops)
    if needs & {"delay_messages", "add.slow_send", "abort.slow_send", *["add.held_at"] * waits}:
        return "network"
    if needs & _OF_ANOTHER_PARTY or is_paired(trace.engine):
        return None
    if requests_showing(engine, as_served(trace), signature) is not None:
        return "HTTP client"
    # Then it takes an abort by ID, which V1's server makes only for its operator.
    is_by_id = "abort" in needs and "abort.hang_up" not in needs
    return "Python code" if is_by_id and "http" in engine.build.fronts else None


def as_served(trace: Trace) -> Trace:
    """What is left of it on the http front, with clients alone and no operator."""
    ops: list[Op] = []
    for op in trace.ops:
        if isinstance(op, Add):
            held: Any = {"held_at": "", "held_after": 0} if op.held_at == SEND else {}
            plain = replace(op, resumable=False, remote=0, unsure=0, sends=False, slow_send=False)
            ops.append(replace(plain, **held))
        elif isinstance(op, Abort):
            ops.append(replace(op, hang_up=True, slow_send=False))
        elif isinstance(op, Step | Finish | Read | Release | Compile):
            ops.append(op)
    # A server offers one pooling task.
    is_by_token = any(isinstance(op, Add) and op.per_token for op in ops)
    task = {"pooler_config": {"task": "token_embed"}} if is_by_token else {}
    return replace(trace, front="http", ops=tuple(ops), engine=trace.engine | task)


def requests_showing(
    engine: SupervisedEngine, served: Trace, signature: Signature
) -> list[Sent] | None:
    """What its clients send, if it has that finding and every request of it takes a route."""
    # An exception that an add raises while it is rendered is a 500 there.
    as_500 = Signature("response-contract", "server-error", signature.cause.removeprefix("add: "))
    with suppress(*CANNOT_RUN):
        start_for(engine, served)
        run = RemoteRun(engine, go_on=True)
        run.play(served.ops)
        sent, is_whole = run.call(in_engine_server.sent), not run.reached[situations.BELOW_HTTP]
        run.drain({signature.invariant})
        if is_whole and not run.sightings.keys().isdisjoint((signature, as_500)):
            return list(sent or ())
    return None


def _with_traffic_for_resets(
    engine: SupervisedEngine, trace: Trace, signature: Signature
) -> Trace | None:
    """A plain reset may only be a short way to do what other requests do: push prefixes out."""
    if ResetPrefixCache() not in trace.ops:
        return None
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
        if still_shows(engine, crowded := replace(trace, ops=tuple(ops)), signature):
            return crowded
    return None


def logprob_shift(engine: SupervisedEngine, trace: Trace) -> float | None:
    """Against each request alone, on an engine with no feature that could be at fault."""
    with suppress(*CANNOT_RUN):
        start_for(engine, trace)
        if not engine.profile.features >= {Feature.LOGPROBS, Feature.TRUE_STATE}:
            return None
        run = RemoteRun(engine, go_on=True)
        run.play(trace.ops)
        run.settle()
        requests = run.call(in_engine_server.comparable) or ()
        kept = {name: trace.engine[name] for name in trace.engine.keys() & OF_THE_MODEL}
        plain = {**kept, "enable_prefix_caching": False}
        start_for(engine, replace(trace, front="sync", engine=plain))
        shifts = [
            output_isolation.greatest_shift(each.request.output, alone)
            for each in requests
            if (alone := run_alone(engine, each)[0])
        ]
        return round(max(shifts), 4) if shifts else None
    return None
