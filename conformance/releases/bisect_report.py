"""Format the result of `bisect` as a table or as JSON."""

import json
from collections.abc import Sequence

from conformance.releases.bisect_ranges import Extent
from conformance.releases.bisect_replay import Trial
from conformance.releases.catalog import VERSIONS


def as_text(extents: Sequence[Extent], trials: Sequence[Trial]) -> str:
    return "\n\n".join(_section(extent, trials) for extent in extents)


def _section(extent: Extent, trials: Sequence[Trial]) -> str:
    finding = extent.finding
    title = "; ".join(filter(None, (finding.invariant, finding.kind, finding.cause)))
    rows = [("release", "ran", "verdict")]
    for trial, (_, verdict, reason) in zip(trials, extent.verdicts, strict=True):
        ran = "-" if trial.problem else f"{trial.model}, {trial.backend}"
        why = f": {' '.join(reason.split())[:200]}" if reason else ""
        rows.append((trial.vllm, ran, verdict + why))
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    table = [f"  {version:<{first}}  {ran:<{second}}  {verdict}" for version, ran, verdict in rows]
    closing = "It showed on none of these releases."
    if extent.specifiers:
        closing = f"vllm = {json.dumps(extent.specifiers)}"
    untried = set(VERSIONS) - {trial.vllm for trial in trials}
    if untried:
        table += ["", f"Not tried, and so in no range: {len(untried)} of the supported releases."]
    return "\n".join([title or "Any finding", "", *table, "", closing])


def as_json(extents: Sequence[Extent], trials: Sequence[Trial], format_number: int) -> str:
    releases = [
        {"vllm": t.vllm, "backend": t.backend, "model": t.model, "problem": t.problem}
        for t in trials
    ]
    findings = [
        {
            "invariant": extent.finding.invariant,
            "kind": extent.finding.kind,
            "cause": extent.finding.cause,
            "vllm": extent.specifiers,
            "releases": [verdict._asdict() for verdict in extent.verdicts],
        }
        for extent in extents
        if extent.finding.invariant or extent.specifiers
    ]
    result = {"format": format_number, "releases": releases, "findings": findings}
    return json.dumps(result, indent=1)
