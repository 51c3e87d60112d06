"""A finding, and the results of a search, a campaign's run and a replay, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from conformance.check.violations import Signature, Violation
from conformance.findings.impact import Impact
from conformance.findings.timeline import Row
from conformance.trace.model import Trace


@dataclass
class Finding:
    """One signature, with the shortest trace known to show it."""

    violation: Violation
    trace: Trace
    needs_drain: bool = False
    count: int = 1
    follows: Signature | None = None  # an earlier error about the same requests
    known_as: str | None = None  # a fixture's name, or the reason in the user's own file
    first_seen_s: float = 0.0
    timeline: tuple[Row, ...] = ()  # it ends with the transition that fails
    path: Path | None = None
    confirmation: str | None = None  # whether a `sim` finding also showed on `cpu`
    since: str | None = None  # the date on which an earlier run in the same folder found it
    needs: tuple[str, ...] | None = None  # the features it requires. None if not tried
    impact: Impact | None = None
    where: tuple[str, ...] = ()  # places in vLLM as FILE:LINE, the likeliest first
    # If it has a fixture's signature: why it is, or is not, that bug.
    evidence: str | None = None
    resembles: tuple[str, ...] = ()  # the fixtures whose fixes did not remove it
    checked: int = 0  # how many sightings of a known bug were replayed
    status: Literal["introduced", "pre-existing"] | None = None  # only with a baseline
    is_ours: bool = False  # a fault of the harness or the machine, and not of vLLM
    is_unjudged: bool = False  # no replay has told yet whether it is new
    # Under `watch`: what was seen and when, and during which test.
    seen: str | None = None
    test: str | None = None

    @property
    def is_new(self) -> bool:
        is_excused = self.known_as or self.is_ours or self.status == "pre-existing"
        return not (is_excused or self.is_unjudged)

    @property
    def signature(self) -> Signature:
        return self.violation.signature

    @property
    def rank(self) -> tuple[float, ...]:
        """The worst sorts first. A finding with no measured impact comes before all others."""
        return self.impact.rank if self.impact else ()

    def fails(self, strict: bool) -> bool:
        return strict or self.violation.severity == "error"


@dataclass
class Difference:
    """One way in which a build and its baseline behave differently, and a trace that shows it."""

    what: str
    trace: Trace
    here: object = None
    baseline: object = None
    count: int = 1  # of the examples that showed it
    path: Path | None = None


class Coverage(NamedTuple):
    """The line coverage of one of vLLM's functions."""

    lines: int
    missed: tuple[int, ...]
    changed: tuple[int, ...] = ()  # the lines that differ from the baseline


@dataclass
class Result:
    """What a search or a replay ran on, reached and found."""

    vllm: str
    backend: str
    model: str
    findings: list[Finding] = field(default_factory=list)
    transitions: int = 0
    seconds: float = 0.0
    reached: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # invariant: why it was not checked
    notes: list[str] = field(default_factory=list)
    refused: dict[str, int] = field(default_factory=dict)  # vLLM's reason: how many engines
    triage_seconds: float = 0.0
    baseline: str | None = None  # its version
    fixed: list[str] = field(default_factory=list)  # traces that fail only on the baseline
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by file:function
    # Pairs of a time in seconds and the number of lines and combinations reached by then.
    growth: list[tuple[float, int]] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)  # features that their probes were shown to see
    unproven: dict[str, str] = field(default_factory=dict)  # feature: why that could not be shown
    # The pairs and triples of features that were at work in one example. They are not stored.
    together: set[tuple[str, ...]] = field(default_factory=set)
    combinations: dict[str, tuple[int, int]] = field(
        default_factory=dict
    )  # how many, and of how many
    differences: list[Difference] = field(default_factory=list)
    varies: list[str] = field(default_factory=list)  # what differs between two runs of one build

    @property
    def changed_and_never_run(self) -> dict[str, list[int]]:
        lines = {name: sorted({*of.changed} & {*of.missed}) for name, of in self.coverage.items()}
        return {name: missed for name, missed in lines.items() if missed}

    @property
    def changed_and_run(self) -> dict[str, list[int]]:
        lines = {name: sorted({*of.changed} - {*of.missed}) for name, of in self.coverage.items()}
        return {name: run for name, run in lines.items() if run}

    @property
    def theirs(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_ours]

    @property
    def ours(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_ours]


class Status(StrEnum):
    PASSED = "Passed"
    FAILED = "Failed"
    INCONCLUSIVE = "Inconclusive"
    INCOMPLETE = "Incomplete"


COMPARED = "transitions compared with the baseline's"
COMBINATIONS = {2: "pairs", 3: "triples"}
STARTED_WITH = "engines with "  # prefixes a feature's name in `reached`
# A search passes only if it has reached all of these. Each maps to advice for reaching it.
_SEARCH_LONGER = "search for longer"
_SMALL_POOL = "pin no large num_gpu_blocks_override, nor max_num_seqs = 1, or search for longer"
CORE_SITUATIONS = {
    "abort: waiting": _SEARCH_LONGER,
    "abort: mid-prefill": "pin no setting that keeps prompts whole, or search for longer",
    "abort: decoding": _SEARCH_LONGER,
    "abort: preempted": _SMALL_POOL,
    "abort: ended": _SEARCH_LONGER,
    "abort: unknown": _SEARCH_LONGER,
    "ended: length": _SEARCH_LONGER,
    "ended: stop": _SEARCH_LONGER,
    "idle step": _SEARCH_LONGER,
    "preemption": _SMALL_POOL,
}
OF_SAMPLING = ("abort: decoding", "ended: length")  # not required of a pooling model


class KnownEntry(NamedTuple):
    """One entry of a user's known-findings file."""

    signature: Signature
    reason: str
    vllm: tuple[str, ...] = ()  # the releases that it applies to; if empty, all


class Watched(NamedTuple):
    engines: int
    command_exit: int | None  # None while it runs, and where we did not start it


@dataclass
class Outcome:
    """One run of a campaign, as every report shows it."""

    result: Result
    seed: int
    started: str  # UTC, as 2026-01-31T22:00:00Z
    replay_flags: tuple[str, ...] = ()  # appended to each finding's replay command
    strict: bool = False
    workers: int = 1
    problem: str | None = None  # why the run did not go to its end
    quiet_entries: list[KnownEntry] = field(default_factory=list)  # entries that matched nothing
    gone: list[Finding] = field(default_factory=list)  # earlier findings that did not show again
    watched: Watched | None = None  # if somebody else drove the engines

    @property
    def new(self) -> list[Finding]:
        return [finding for finding in self.result.findings if finding.is_new]

    @property
    def pre_existing(self) -> list[Finding]:
        return [f for f in self.result.theirs if f.status == "pre-existing" and not f.known_as]

    @property
    def unjudged(self) -> list[Finding]:
        return [finding for finding in self.result.findings if finding.is_unjudged]

    @property
    def known(self) -> list[Finding]:
        known = (finding for finding in self.result.findings if finding.known_as)
        return sorted(known, key=lambda finding: (finding.rank, -finding.count))

    @property
    def fails(self) -> bool:
        return any(finding.fails(self.strict) for finding in self.new)

    @property
    def unreached(self) -> list[str]:
        return [each for each in CORE_SITUATIONS if self.result.reached.get(each) == 0]

    @property
    def status(self) -> Status:
        if self.problem is not None:
            return Status.INCOMPLETE
        if self.fails:
            return Status.FAILED
        result = self.result
        if result.ours or result.unproven or self.unjudged or not result.transitions:
            return Status.INCOMPLETE
        return Status.INCONCLUSIVE if self.unreached else Status.PASSED


class Aftermath(NamedTuple):
    """What happens when a leaking trace is repeated: how the pool fills, and how that ends."""

    pool: str
    capacity: int
    held: tuple[int, ...]  # after each round
    ending: str | None  # None if time ran out first


@dataclass
class Replay:
    trace: Trace
    result: Result
    timeline: tuple[Row, ...]
    altered: Mapping[str, str]  # the trace's settings that the engine lacks or changed
    aftermath: Aftermath | None = None
    path: Path | None = None
    disagreement: str | None = None  # with the same trace on the sync front

    @property
    def reproduces(self) -> bool:
        """Whether the expected signature appeared. Other findings count all the same."""
        expect = self.trace.expect
        return bool(expect and any(expect.matches(f.signature) for f in self.result.findings))

    def fails(self, strict: bool) -> bool:
        """A known bug fails a replay too, unless the baseline has it."""
        counted = (f for f in self.result.theirs if f.status != "pre-existing")
        return bool(self.disagreement) or any(finding.fails(strict) for finding in counted)


def summed(results: Sequence[Result]) -> Result:
    def distinct(values: list[str]) -> str:
        return ", ".join(dict.fromkeys(name for value in values for name in value.split(", ")))

    total = Result(
        distinct([result.vllm for result in results]),
        distinct([result.backend for result in results]),
        distinct([result.model for result in results]),
    )
    for result in results:
        total.findings += result.findings
        total.transitions += result.transitions
        total.seconds += result.seconds
        total.skipped |= result.skipped
        total.unproven |= result.unproven
        total.notes += [note for note in result.notes if note not in total.notes]
        total.triage_seconds += result.triage_seconds
        total.baseline = total.baseline or result.baseline
        total.growth = max(total.growth, result.growth, key=_height)
        for name, own in result.coverage.items():
            missed = set(total.coverage.get(name, own).missed).intersection(own.missed)
            total.coverage[name] = own._replace(missed=tuple(sorted(missed)))
        total.together |= result.together
        total.combinations |= result.combinations
        total.differences += result.differences
        total.varies = sorted({*total.varies, *result.varies})
        total.fixed = sorted({*total.fixed, *result.fixed})
        for sums, counts in ((total.reached, result.reached), (total.refused, result.refused)):
            for what, times in counts.items():
                sums[what] = sums.get(what, 0) + times
    for size, name in COMBINATIONS.items() if total.together else ():
        met = sum(len(each) == size for each in total.together)
        total.combinations[name] = met, total.combinations[name][1]
    # A feature that any shard failed to prove is unproven: hosts and models may differ.
    total.proven = sorted({name for each in results for name in each.proven} - {*total.unproven})
    return total


def _height(growth: list[tuple[float, int]]) -> int:
    return growth[-1][1] if growth else 0


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
