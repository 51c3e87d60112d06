"""For `bisect`: which releases to try, and the version ranges that each finding affects.

Every release is tried. A binary search would assume one range, and bugs come back.
"""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from conformance.check.violations import Signature
from conformance.errors import BadInput, shown
from conformance.releases import catalog
from conformance.releases.bisect_replay import Trial
from conformance.releases.catalog import Release
from conformance.trace.model import Expect


class Verdict(NamedTuple):
    vllm: str
    verdict: Literal["affected", "unaffected", "unknown"]
    reason: str | None = None  # why it is unknown


class Extent(NamedTuple):
    """One finding, across the releases."""

    finding: Expect
    verdicts: tuple[Verdict, ...]

    @property
    def specifiers(self) -> list[str]:
        return specifiers(
            [each.vllm for each in self.verdicts],
            [each.vllm for each in self.verdicts if each.verdict == "affected"],
        )


def releases_named(given: str) -> list[Release]:
    """A range picks among the supported releases. A list may name any."""
    if not set(given) & set("<>=~!"):
        named = {catalog.release_for(each) for each in given.replace(",", " ").split() or [given]}
        return sorted(named, key=lambda release: Version(release.version))
    try:
        wanted = SpecifierSet(given)
    except InvalidSpecifier:
        raise BadInput(f"{shown(given)} is not a range such as '>=0.6,<0.8'") from None
    if not (chosen := [each for each in catalog.SUPPORTED if each.version in wanted]):
        raise BadInput(f"{shown(given)} holds none of {', '.join(catalog.VERSIONS)}")
    return chosen


def extents(trials: Sequence[Trial], expect: Expect | None) -> list[Extent]:
    """The expected finding's ranges, or with no `[expect]`, those of each root finding."""
    meant = Expect(expect.invariant, expect.kind, expect.cause) if expect else Expect()
    findings = [meant]
    if meant == Expect():
        roots: list[Signature] = [root for trial in trials for root in trial.roots]
        findings = [Expect(*root) for root in dict.fromkeys(roots)] or findings
    stated = expect or Expect()
    return [Extent(f, tuple(_verdict(trial, f, stated) for trial in trials)) for f in findings]


def _verdict(trial: Trial, finding: Expect, stated: Expect) -> Verdict:
    if any(finding.matches(signature) for signature in trial.seen):
        return Verdict(trial.vllm, "affected")
    reasons = [trial.problem, *trial.altered, stated.lack_on(trial.backend)]
    reasons += [why for invariant, why in trial.unchecked if invariant == finding.invariant]
    if other := trial.cut_short_by:
        reasons.append(f"another finding ended the run: {other.cause}")
    reason = "; ".join(filter(None, reasons))
    return Verdict(trial.vllm, "unknown", reason) if reason else Verdict(trial.vllm, "unaffected")


def specifiers(tried: Collection[str], affected: Collection[str]) -> list[str]:
    """Version specifiers that cover no supported release that was not seen to be affected."""
    versions = sorted({*catalog.VERSIONS, *tried}, key=Version)
    spelled = []
    for is_affected, alike in groupby(versions, key=lambda version: version in affected):
        first, *rest = alike
        last = rest[-1] if rest else first
        if is_affected and last == versions[-1]:
            spelled.append(f">={first}")
        elif is_affected:
            spelled.append(f">={first},<={last}" if rest else f"=={first}")
    return spelled
