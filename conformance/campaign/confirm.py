"""Replay each new `sim` finding on the `cpu` backend, which runs vLLM's own model runner."""

from collections.abc import Callable
from dataclasses import replace

from conformance.errors import BadInput, EngineError
from conformance.findings.results import Finding, Result
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.run.replay import replay


def confirm(result: Result, target: Target, pulse: Callable[[], None] = lambda: None) -> None:
    unconfirmed = [f for f in result.findings if f.is_new and not f.confirmation]
    if result.backend != "sim" or not unconfirmed:
        return
    try:
        with SupervisedEngine(replace(target, backend="cpu"), pulse) as real:
            for finding in unconfirmed:
                finding.confirmation = _on_real_runner(real, finding)
    except EngineError as error:
        for finding in unconfirmed:
            finding.confirmation = _not_tried(error)


def _on_real_runner(engine: SupervisedEngine, finding: Finding) -> str:
    try:
        seen = replay(engine, finding.trace).result.findings
    except (BadInput, EngineError) as error:
        # `cpu` accepts other drafts, so an ID may still be live where the trace reuses it.
        return _not_tried(error)
    if any(other.signature == finding.signature for other in seen):
        return "is confirmed on the cpu backend"
    usual = ", as is usual with speculation, since a real model accepts other drafts"
    speculates = "speculative_config" in finding.trace.engine
    return f"is not confirmed: it did not show on the cpu backend{usual * speculates}"


def _not_tried(error: Exception) -> str:
    return f"could not be tried on the cpu backend: {error}"
