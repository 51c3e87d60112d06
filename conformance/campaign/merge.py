"""Merge the results of several shards, keeping one finding for each signature."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.check.violations import Signature
from conformance.findings.results import Finding, Result, summed
from conformance.triage.shrink import NOT_AGAIN


def length(operations: int) -> float:
    """An empty trace, as a lost process may leave, counts as the longest and not the shortest."""
    return operations or float("inf")


def merged(results: Sequence[Result]) -> Result:
    total = summed(results)
    alike: dict[Signature, list[Finding]] = {}
    for finding in total.findings:
        alike.setdefault(finding.signature, []).append(finding)
    total.findings = list(map(_best, alike.values()))
    return total


def _best(findings: list[Finding]) -> Finding:
    """Hosts may run different releases, so a finding that is new on any of them is new."""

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
