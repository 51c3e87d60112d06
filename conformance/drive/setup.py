"""What a vLLM offers, and what one engine is started with."""

from typing import NamedTuple

from conformance.drive.surface import Plain
from conformance.trace.model import Settings


class Build(NamedTuple):
    """The vLLM under test."""

    version: str
    backend: str
    fronts: tuple[str, ...]
    presets: tuple[str, ...]
    settings: frozenset[str]
    tunable: frozenset[str]  # those worth drawing on this engine
    slow_batches: bool  # a step's cost grows steeply with the batch
    has_core_process: bool = False  # behind its async front
    most_workers: int = 1
    most_ranks: int = 1  # of data parallelism
    root: str = ""  # the folder of its package
    notes: tuple[str, ...] = ()  # on the names that it has changed
    refusal: str | None = None  # if it has lost names that the probes need
    plain: Plain = Plain()


class Devices(NamedTuple):
    """The accelerators that a vLLM could use."""

    number: int
    what: str = ""
    problem: str | None = None  # why there is none


class Setup(NamedTuple):
    """What one engine is started with."""

    model: str
    front: str
    settings: Settings
