"""Make one result of several workers' results, with one finding for each signature."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from conformance.findings import Finding, Result, Signature


def length(finding: Finding) -> float:
    """A lost worker may have left no operations, which is no short way to show anything."""
    return len(finding.trace.ops) or float("inf")


def merged(results: Sequence[Result]) -> Result:
    def distinct(values: list[str]) -> str:
        return ", ".join(dict.fromkeys(name for value in values for name in value.split(", ")))

    total = Result(
        distinct([result.vllm for result in results]),
        distinct([result.backend for result in results]),
        distinct([result.model for result in results]),
    )
    reached: Counter[str] = Counter()
    alike: dict[Signature, list[Finding]] = {}
    for result in results:
        total.transitions += result.transitions
        total.skipped |= result.skipped
        total.notes += [note for note in result.notes if note not in total.notes]
        reached.update(result.reached)
        for finding in result.findings:
            alike.setdefault(finding.signature, []).append(finding)
    total.reached = dict(reached)
    total.findings = sorted(map(_best, alike.values()), key=lambda finding: finding.first_seen_s)
    return total


def _best(findings: list[Finding]) -> Finding:
    return replace(
        min(findings, key=lambda f: (length(f), not f.timeline, not f.confirmation)),
        count=sum(finding.count for finding in findings),
        first_seen_s=min(finding.first_seen_s for finding in findings),
    )
