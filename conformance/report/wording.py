"""What every format says in the same words. Nothing here is escaped: each format does that."""

import shlex
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from conformance.findings import Finding, KnownEntry, Outcome, Result, Signature
from conformance.trace.fixtures import fixture_paths, shipped_fixtures

NEW = "New findings"
KNOWN = "Known findings, and how often each was seen"
QUIET = "Entries of your known-findings file that did not fire"
GONE = "Earlier runs' findings that did not show again"
NOTHING_RAN = "no transition was made"


class Status(StrEnum):
    PASSED = "Passed"
    FAILED = "Failed"
    INCOMPLETE = "Incomplete"


class Verdict(NamedTuple):
    status: Status
    reason: str  # all our own words, and so safe in any format

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verdict(outcome: Outcome) -> Verdict:
    new = outcome.new
    found = counted(len(new), "new finding" if outcome.fails else "new warning")
    if earlier := sum(finding.since is not None for finding in new):
        found += f", {earlier:,} of them seen in an earlier run" if new[1:] else ", seen before"
    if outcome.problem is not None:
        so_far = f"; {found}" if new else ""
        return Verdict(Status.INCOMPLETE, f"the run did not go to its end{so_far}")
    if outcome.fails:
        return Verdict(Status.FAILED, found)
    if not outcome.result.transitions:
        return Verdict(Status.INCOMPLETE, NOTHING_RAN)
    reason = found if new else "no new finding"
    if skipped := outcome.result.skipped:
        reason += f"; {counted(len(skipped), 'invariant')} not checked"
    return Verdict(Status.PASSED, reason)


def newest_first(outcome: Outcome) -> list[Finding]:
    """The new findings: what fails, and then what nobody has seen yet."""
    return sorted(outcome.new, key=lambda f: (not f.fails(outcome.strict), f.since is not None))


def signature_line(signature: Signature) -> str:
    return f"{signature.invariant}: {signature.kind}; {signature.cause}"


def history(finding: Finding) -> list[str]:
    """What else is known of a finding, a sentence each."""
    sentences = []
    if finding.known_as:
        fixture = shipped_fixtures().get(finding.known_as)
        report = f", reported in {fixture.source}" if fixture and fixture.source else ""
        sentences.append(f"Known: {finding.known_as}{report}")
    if finding.since:
        sentences.append(f"First found on {finding.since}.")
    if finding.confirmation:
        sentences.append(f"This finding {finding.confirmation}.")
    return sentences


def known_line(finding: Finding) -> str:
    """A fixture's name says what it is, and a user's reason need not."""
    if finding.known_as in fixture_paths():
        return str(finding.known_as)
    return f"{signature_line(finding.signature)} (yours: {finding.known_as})"


def quiet_line(entry: KnownEntry) -> str:
    releases = f" (vLLM {' or '.join(entry.vllm)})" if entry.vllm else ""
    return f"{signature_line(entry.signature)}{releases}: {entry.reason}"


def gone_line(finding: Finding) -> str:
    since = f" (first found on {finding.since})" if finding.since else ""
    return f"{signature_line(finding.signature)}{since}"


def remarks(result: Result) -> list[str]:
    skips = [f"Not checked: {name}, as {why}" for name, why in result.skipped.items()]
    return [*(f"Note: {note}" for note in result.notes), *skips]


def effort(outcome: Outcome) -> str:
    result = outcome.result
    minutes = round(result.seconds / 60)
    time = f"{result.seconds:.0f} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
    return f"{counted(result.transitions, 'transition')} in {time}"


def schedule(outcome: Outcome) -> str:
    strict = "; warnings fail too" if outcome.strict else ""
    return f"Started {outcome.started}, with {counted(outcome.workers, 'worker')}{strict}"


def never_reached(result: Result) -> list[str]:
    return sorted(situation for situation, times in result.reached.items() if not times)


def replay_flags(
    release: str | None,
    backend: str,
    plugins: Sequence[str],
    strict: bool,
    hang_seconds: float | None = None,
) -> tuple[str, ...]:
    pairs = [("--vllm", release), ("--backend", backend), *(("--plugin", p) for p in plugins)]
    pairs.append(("--hang-time", f"{hang_seconds:g}s" if hang_seconds else None))
    words = tuple(word for flag, value in pairs if value for word in (flag, value))
    return (*words, "--strict") if strict else words


def replay_command(trace: Path, flags: Sequence[str]) -> str:
    path = str(trace)
    return shlex.join(
        ["vllm-conformance", "replay", f"./{path}" if path[0] == "-" else path, *flags]
    )
