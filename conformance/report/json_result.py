"""Results as JSON."""

import json
from collections.abc import Sequence

from conformance.findings.results import (
    Finding,
    KnownEntry,
    Outcome,
    Replay,
    Result,
    Status,
    summed,
)
from conformance.report.counters import grouped
from conformance.report.wording import combinations

FORMAT = 1


def search_json(outcome: Outcome) -> str:
    run = {
        "verdict": outcome.status.lower(),
        "refused": outcome.result.refused,
        "triage_seconds": round(outcome.result.triage_seconds, 1),
        "harness_faults": list(map(_finding, outcome.result.ours)),
        "unjudged": list(map(_finding, outcome.unjudged)),
        "changed_and_never_run": outcome.result.changed_and_never_run,
        "combinations": combinations(outcome.result),
        "situations": grouped(outcome.result),
        "seed": outcome.seed,
        "started": outcome.started,
        "workers": outcome.workers,
        "problem": outcome.problem,
        "quiet_entries": list(map(_entry, outcome.quiet_entries)),
        "gone": list(map(_finding, outcome.gone)),
        **(outcome.watched._asdict() if outcome.watched else {}),
    }
    return json.dumps({"format": FORMAT, **_result(outcome.result), **run}, indent=1)


def replays_json(replays: Sequence[Replay], status: Status) -> str:
    """The top level sums all the replays. `replays` has each by itself."""
    total = summed([replay.result for replay in replays])
    each = list(map(_replay, replays))
    rest = {"verdict": status.lower(), "replays": each}
    return json.dumps({"format": FORMAT, **_result(total), **rest}, indent=1)


def _replay(replay: Replay) -> dict[str, object]:
    return {
        "trace": str(replay.path),
        "front": replay.trace.front,
        **_result(replay.result),
        "reproduces": replay.reproduces if replay.trace.expect else None,
        "altered": dict(replay.altered),
        "aftermath": replay.aftermath._asdict() if replay.aftermath else None,
        "disagreement": replay.disagreement,
    }


def _result(result: Result) -> dict[str, object]:
    return {
        "vllm": result.vllm,
        "backend": result.backend,
        "model": result.model,
        "transitions": result.transitions,
        "seconds": round(result.seconds, 1),
        "findings": [_finding(each) for each in result.theirs if not each.is_unjudged],
        "reached": dict(sorted(result.reached.items())),
        "skipped": result.skipped,
        "proven": result.proven,
        "unproven": result.unproven,
        "notes": result.notes,
        **({"baseline": result.baseline, "fixed": result.fixed} if result.baseline else {}),
    }


def _finding(finding: Finding) -> dict[str, object]:
    impact = finding.impact
    return {
        **finding.signature._asdict(),
        "severity": finding.violation.severity,
        "known": finding.known_as is not None,
        "known_as": finding.known_as,
        "message": finding.violation.message,
        "detail": finding.violation.detail,
        "where": finding.where,
        "count": finding.count,
        "follows": finding.follows._asdict() if finding.follows else None,
        "confirmation": finding.confirmation,
        "trace": str(finding.path) if finding.path else None,
        "ops": len(finding.trace.ops),
        "first_seen_s": round(finding.first_seen_s, 1),
        "since": finding.since,
        "needs": finding.needs,
        "impact": impact and {**impact._asdict(), "realistic": impact.is_realistic},
        "evidence": finding.evidence,
        "checked": finding.checked,
        **({"seen": finding.seen, "test": finding.test} if finding.seen else {}),
        **({"status": finding.status} if finding.status else {}),
    }


def _entry(entry: KnownEntry) -> dict[str, object]:
    return {**entry.signature._asdict(), "reason": entry.reason, "vllm": entry.vllm}
