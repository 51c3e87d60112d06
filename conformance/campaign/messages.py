"""What the campaign tells a shard, and what a shard tells it back."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from conformance.findings.results import KnownEntry, Result
from conformance.probes.renames import Rename
from conformance.releases.catalog import Release
from conformance.search.corpus import Entry
from conformance.trace.model import Settings, Trace


@dataclass(frozen=True)
class Order:
    seconds: float
    seed: int
    vllm: Release | None = None
    backend: str = "auto"
    models: tuple[str, ...] = ()  # with none, the release's default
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
    corpus: tuple[Trace, ...] = ()  # this shard's share of what earlier runs have kept
    # With --config: every feature is pinned or left to vLLM, and findings are lifted to these.
    deployed_sizes: Settings | None = None
    # The same for each process of one shard, and for no other.
    name: str = ""


@dataclass
class News:
    """All that one process has to say so far. Each replaces the one before."""

    pid: int
    activity: str = "starting"
    lines: list[str] = field(default_factory=list)  # for the user, and sent once
    release: str | None = None  # as `--vllm` spells it, if it runs in a cached environment
    result: Result | None = None
    replayed: int = 0  # of the order's earlier traces
    unplayable: tuple[int, ...] = ()  # the places of those that could not run
    # The operations and stacks that the process before this one left.
    legacy: tuple[Trace | None, str] | None = None
    new_entries: list[Entry] = field(default_factory=list)  # of its corpus, and sent once
    error: Exception | None = None
    is_last: bool = False
