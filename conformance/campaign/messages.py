"""The messages between a campaign and a shard: the shard's task, and its status."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from conformance.findings.results import KnownEntry, Result
from conformance.probes.names.survey import Rename
from conformance.releases.catalog import Release
from conformance.trace.model import Settings, Trace


@dataclass(frozen=True)
class ShardTask:
    seconds: float
    seed: int
    vllm: Release | None = None
    backend: str = "auto"
    models: tuple[str, ...] = ()  # if empty, the release's default
    assumed_version: str | None = None
    hang_seconds: float | None = None
    patch: str | None = None
    plugins: tuple[str, ...] = ()
    pinned: Settings = field(default_factory=dict)
    front: str | None = None
    shrink_seconds: float = 60.0
    uses_fixtures: bool = True
    known: tuple[KnownEntry, ...] = ()
    earlier: tuple[tuple[Path, Trace], ...] = ()
    transitions: float = inf
    renames: tuple[Rename, ...] = ()
    baseline: Release | None = None
    fixtures: tuple[str, ...] = ()  # this shard's share of those to compare with the baseline
    ends_at_first_failure: bool = False
    corpus: tuple[Trace, ...] = ()  # this shard's share of the stored corpus
    # With --config: the sizes to which findings are lifted. No feature is then drawn.
    deployed_sizes: Settings | None = None
    compares: bool = False  # with the baseline, in place of judging findings
    only_replays: bool = False  # the earlier traces
    # Identifies the shard, across the processes that replace one another.
    name: str = ""


@dataclass
class ShardStatus:
    """One process's whole state so far. Each status replaces the one before."""

    pid: int
    activity: str = "starting"
    lines: list[str] = field(default_factory=list)  # for the user, and sent once
    release: str | None = None  # as `--vllm` spells it, if it runs in a cached environment
    result: Result | None = None
    replayed: int = 0  # how many of the task's earlier traces
    unplayable: tuple[int, ...] = ()  # the indices of those that could not run
    # The trace and stacks in the crash log of the process that this one replaces.
    previous_crash: tuple[Trace | None, str] | None = None
    error: Exception | None = None
    is_last: bool = False
