"""Make one result of several shards' results, with one finding for each signature."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.check.violations import Signature
from conformance.findings.results import Finding, Result, summed
from conformance.triage.shrink import NOT_AGAIN


def length(operations: int) -> float:
    """A lost process may have left no operations, which is no short way to show anything."""
    return operations or float("inf")


def merged(results: Sequence[Result]) -> Result:
    total = summed(results)
    alike: dict[Signature, list[Finding]] = {}
    for finding in total.findings:
        alike.setdefault(finding.signature, []).append(finding)
    total.findings = list(map(_best, alike.values()))
    return total


def _best(findings: list[Finding]) -> Finding:
    """Machines may run different releases, and what is new on one of them is new."""

    def rank(f: Finding) -> tuple[float, ...]:
        standing = (
            not f.is_new,
            not f.is_ours,
            f.is_unjudged,
            bool(f.known_as),
            f.confirmation == NOT_AGAIN,
        )
        is_bare = not f.evidence, not f.status
        return *standing, *is_bare, length(len(f.trace.ops)), not f.timeline, not f.confirmation

    return replace(
        min(findings, key=rank),
        count=sum(finding.count for finding in findings),
        checked=sum(finding.checked for finding in findings),
        first_seen_s=min(finding.first_seen_s for finding in findings),
    )
