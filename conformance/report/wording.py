"""The phrases that all report formats share. Nothing here is escaped: each format does that."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from conformance.bugs.records import bugs
from conformance.check.violations import Signature
from conformance.findings.impact import Impact
from conformance.findings.results import (
    CORE_SITUATIONS,
    Finding,
    KnownEntry,
    Outcome,
    Result,
    Status,
)
from conformance.trace.fixtures import shipped_fixtures

NEW = "New findings"
KNOWN = "Known bugs, and how often each was seen"
QUIET = "Entries of your known-findings file that did not fire"
GONE = "Earlier runs' findings that did not show again"
PRE_EXISTING = "Pre-existing findings, which the baseline has too"
UNJUDGED = "Unjudged sightings, which no replay has told to be new or not"
FIXED = "Fixed: these show on the baseline, and not here"
OURS = "Faults of vllm-conformance or of this machine, and not of vLLM"
UNPROVEN = "Features that our probes could not be shown to see"
LOST = "Probes that were switched off"
NEVER_RUN = "Changed lines that no example was seen to run"
REFUSED = "Settings that vLLM refused, by its reason"
ADVICE = "What would make this run conclusive"
NOTHING_RAN = "no transition was made"
_CALLERS = {
    "network": "it takes messages that are late or lost",
    "HTTP client": "an HTTP client can cause it",
    "Python code": "it takes Python code",
    "administrator": "only an administrator can cause it",
}


class Verdict(NamedTuple):
    status: Status
    reason: str  # holds no foreign text, so it needs no escaping

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verdict(outcome: Outcome) -> Verdict:
    new, result, status = outcome.new, outcome.result, outcome.status
    adjective = "introduced" if result.baseline else "new"
    found = counted(len(new), f"{adjective} {'finding' if outcome.fails else 'warning'}")
    if earlier := sum(finding.since is not None for finding in new):
        found += f", {earlier:,} of them seen in an earlier run" if new[1:] else ", seen before"
    unjudged = [f"{len(outcome.unjudged):,} unjudged"] * bool(outcome.unjudged)
    if status is Status.INCOMPLETE:
        reason = "a sighting did not show again" if outcome.unjudged else NOTHING_RAN
        reason = unproven_reason(result) if result.unproven else reason
        reason = reason if outcome.problem is None else "the run did not go to its end"
        if outcome.watched:
            reason = _why_not_all_watched(outcome) or reason
        reason = "a fault that is not vLLM's got in the way" if result.ours else reason
        return Verdict(status, "; ".join([reason, *[found] * bool(new), *unjudged]))
    reasons = [found if new else f"no {adjective} finding", *unjudged]
    if status is Status.INCONCLUSIVE:
        reasons[0] += f", but the search never reached {', '.join(map(repr, outcome.unreached))}"
    if result.fixed:
        reasons.append(f"{len(result.fixed):,} fixed")
    if result.skipped and status is not Status.FAILED:
        reasons.append(f"{counted(len(result.skipped), 'invariant')} not checked")
    return Verdict(status, "; ".join(reasons))


def _why_not_all_watched(outcome: Outcome) -> str | None:
    if outcome.problem is None and outcome.result.unproven:
        return f"we lost {', '.join(outcome.result.unproven)}"
    is_waiting = outcome.problem is None and outcome.unjudged
    return "a finding was not replayed" if is_waiting else None


def unproven_reason(result: Result) -> str:
    return f"our probes could not be shown to see {', '.join(result.unproven)}"


def unproven_lines(result: Result) -> list[str]:
    return [f"{feature}: {why}" for feature, why in result.unproven.items()]


def lists(outcome: Outcome) -> dict[str, list[str]]:
    """The lists that every format shows, by title. Empty ones are left out."""
    result = outcome.result
    refusals = sorted(result.refused.items(), key=lambda pair: -pair[1])
    is_inconclusive = outcome.status is Status.INCONCLUSIVE
    every = {
        ADVICE: [f"{s}: {CORE_SITUATIONS[s]}" for s in outcome.unreached if is_inconclusive],
        LOST if outcome.watched else UNPROVEN: unproven_lines(result),
        OURS: [_with_trace(f, f.violation.message.partition("\n")[0]) for f in result.ours],
        UNJUDGED: [_with_trace(f, signature_line(f.signature)) for f in outcome.unjudged],
        FIXED: result.fixed,
        PRE_EXISTING: [_with_trace(f, signature_line(f.signature)) for f in outcome.pre_existing],
        NEVER_RUN: line_lists(result.changed_and_never_run),
        REFUSED: [f"{times:,} x {reason}" for reason, times in refusals],
    }
    return {title: lines for title, lines in every.items() if lines}


def line_lists(by_function: Mapping[str, Sequence[int]]) -> list[str]:
    return [
        f"{function}, {'line' if len(lines) == 1 else 'lines'} {', '.join(map(str, lines))}"
        for function, lines in by_function.items()
    ]


def combinations(result: Result) -> dict[str, dict[str, int]]:
    return {name: {"met": met, "of": of} for name, (met, of) in result.combinations.items()}


def _with_trace(finding: Finding, line: str) -> str:
    return f"{line} ({finding.path})" if finding.path else line


def worst_first(outcome: Outcome) -> list[Finding]:
    """The new findings: failures first, then by impact, then those not seen before."""
    return sorted(
        outcome.new, key=lambda f: (not f.fails(outcome.strict), f.rank, f.since is not None)
    )


def impact_lines(impact: Impact) -> list[str]:
    size = {True: "Realistic", False: "A corner case"}[impact.is_realistic]
    size = "Not tried at full size" if impact.full_size is None else size
    shift = impact.logprob_shift
    parts = [impact.harm + ("" if shift is None else f", by up to {shift:g} in a logprob")]
    parts += [_CALLERS[impact.caller]] if impact.caller else []
    for circumstance, shows in (
        ("at full size", impact.full_size),
        ("at all of your deployment's sizes", impact.deployed_sizes),
        ("with a roomy pool", impact.roomy_pool),
        ("with instant copies", impact.instant_copies),
    ):
        if shows is not None:
            parts.append(f"{'shows' if shows else 'did not show'} {circumstance}")
    unlifted = "It could not be lifted to sizes that CUDA accepts, so it may not show on a GPU."
    return [f"{size}: {'; '.join(parts)}.", *([unlifted] if impact.cuda_sizes is False else ())]


def signature_line(signature: Signature) -> str:
    return f"{signature.invariant}: {signature.kind}; {signature.cause}"


def history(finding: Finding) -> list[str]:
    """One sentence for each further fact about a finding, such as its status and impact."""
    sentences = [f"{finding.seen}."] if finding.seen else []
    if finding.test:
        sentences.append(f"The test was {finding.test}.")
    if finding.known_as:
        fixture = shipped_fixtures().get(finding.known_as)
        report = f", reported in {fixture.source}" if fixture and fixture.source else ""
        sentences.append(f"Known: {finding.known_as}{report}")
    if finding.evidence:
        sentences.append(finding.evidence)
    if finding.status:
        has = "lacks it" if finding.status == "introduced" else "has it too"
        sentences.append(f"{finding.status.capitalize()}: the baseline {has}.")
    if finding.needs:
        sentences.append(f"Needs: {', '.join(finding.needs)}.")
    if finding.impact:
        sentences += impact_lines(finding.impact)
    if finding.since:
        sentences.append(f"First found on {finding.since}.")
    if finding.confirmation:
        sentences.append(f"This finding {finding.confirmation}.")
    return sentences


def known_bugs(outcome: Outcome) -> dict[str, list[Finding]]:
    """One bug may show under several signatures. A user's reason gets its signature too."""
    bug_of = {fixture: bug.name for bug in bugs().values() for fixture in bug.fixes}
    found: dict[str, list[Finding]] = {}
    for finding in outcome.known:
        theirs = f"{signature_line(finding.signature)} (yours: {finding.known_as})"
        found.setdefault(bug_of.get(finding.known_as or "", theirs), []).append(finding)
    return found


def known_lines(outcome: Outcome) -> list[str]:
    lines = []
    for name, findings in known_bugs(outcome).items():
        checked = sum(finding.checked for finding in findings)
        times = sum(finding.count for finding in findings)
        lines.append(f"{times:,} x {name}" + f" ({checked:,} checked)" * bool(checked))
    return lines


def quiet_line(entry: KnownEntry) -> str:
    releases = f" (vLLM {' or '.join(entry.vllm)})" if entry.vllm else ""
    return f"{signature_line(entry.signature)}{releases}: {entry.reason}"


def gone_line(finding: Finding) -> str:
    since = f" (first found on {finding.since})" if finding.since else ""
    return f"{signature_line(finding.signature)}{since}"


def remarks(result: Result) -> list[str]:
    skips = [f"Not checked: {name}, as {why}" for name, why in result.skipped.items()]
    return [*together(result), *(f"Note: {note}" for note in result.notes), *skips]


def together(result: Result) -> list[str]:
    shares = [f"{met:,} of {of:,} {name}" for name, (met, of) in result.combinations.items()]
    return [f"Features at work in one example: {' and '.join(shares)}"] * bool(shares)


def effort(outcome: Outcome) -> str:
    result = outcome.result
    minutes = round(result.seconds / 60)
    time = f"{result.seconds:.0f} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
    return f"{counted(result.transitions, 'transition')} in {time}"


def schedule(outcome: Outcome) -> str:
    strict = "; warnings fail too" if outcome.strict else ""
    triage = round(outcome.result.triage_seconds)
    spent = f"; each spent {triage} s on telling known bugs from new ones" if triage else ""
    shards = f"with {counted(outcome.workers, 'shard')}"
    how = f"and watched {counted(outcome.watched.engines, 'engine')}" if outcome.watched else shards
    return f"Started {outcome.started}, {how}{spent}{strict}"


def replay_flags(
    release: str | None,
    backend: str,
    plugins: Sequence[str],
    strict: bool,
    hang_seconds: float | None = None,
    assumed_version: str | None = None,
    renames: Sequence[object] = (),
    baseline: str | None = None,
) -> tuple[str, ...]:
    pairs = [("--vllm", release), ("--backend", backend), *(("--plugin", p) for p in plugins)]
    pairs.append(("--hang-time", f"{hang_seconds:g}s" if hang_seconds else None))
    pairs += [("--assume-version", assumed_version), ("--baseline", baseline)]
    pairs += [("--rename", str(rename)) for rename in renames]
    words = tuple(word for flag, value in pairs if value for word in (flag, value))
    return (*words, "--strict") if strict else words


def replay_command(file: Path, flags: Sequence[str], command: str = "replay") -> str:
    path = f"./{file}" if str(file).startswith("-") else str(file)
    return shlex.join(["vllm-conformance", command, path, *flags])
