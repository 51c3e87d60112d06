"""What a search is asked to do."""

from dataclasses import dataclass, field
from math import inf

from conformance.trace.model import Settings, Trace
from conformance.triage.known import Known


@dataclass(frozen=True)
class Plan:
    model: str
    seconds: float
    seed: int
    pinned: Settings = field(default_factory=dict)
    front: str | None = None
    known: Known = field(default_factory=Known)
    shrink_seconds: float = 60.0
    more_models: tuple[str, ...] = ()
    earlier: tuple[Trace, ...] = ()  # replayed before anything is generated
    transitions: float = inf
    fixtures: tuple[str, ...] = ()  # to compare with a baseline, once the search is over
    corpus: tuple[Trace, ...] = ()  # what earlier releases of ours have kept
    deployed_sizes: Settings | None = None  # with these, only sizes are drawn
    skips_unfit_models: bool = False  # those that cannot have the pinned settings
