"""Validate the suite's `--vllm-*` options."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

import pytest

from conformance.findings.results import KnownEntry
from conformance.probes import renames
from conformance.probes.names.survey import Rename
from conformance.releases import choice
from conformance.releases.catalog import Release
from conformance.trace import values
from conformance.trace.model import BACKENDS, Settings
from conformance.trace.settings import parse_assignments
from conformance.triage.known import read_known

_SECONDS = 15.0


@dataclass(frozen=True)
class Options:
    backend: str
    model: str | None
    release: Release | None
    assumed_version: str | None
    seconds: float
    shards: int
    seed: int | None
    out: Path
    pinned: Settings
    strict: bool
    known: tuple[KnownEntry, ...]
    plugins: tuple[str, ...]
    baseline: Release | None
    transitions: float
    renames: tuple[Rename, ...]


def read_options(config: pytest.Config) -> Options:
    given = config.option
    with values.at("--vllm-backend"):
        backend = values.choice(given.vllm_backend, "backend", ("auto", *BACKENDS))
    with values.at("--vllm-model"):
        model = given.vllm_model and values.model(given.vllm_model)
    with values.at("--vllm-assume-version"):
        assumed = given.vllm_assume_version and choice.assumed_version(given.vllm_assume_version)
    flags = ("--vllm-release", "--vllm-baseline")
    asked, baseline = choice.named_pair(given.vllm_release, given.vllm_baseline, assumed, flags)
    with values.at("--vllm-release"):
        release = asked and choice.choose_release(asked, model)
    with values.at("--vllm-rename"):
        renamed = tuple(map(renames.parse, given.vllm_rename))
    with values.at("--vllm-transitions"):
        transitions = (
            inf if given.vllm_transitions is None else values.whole(given.vllm_transitions, 1)
        )
    with values.at("--vllm-time"):
        seconds = _SECONDS if transitions == inf else inf
        seconds = seconds if given.vllm_time is None else values.seconds(given.vllm_time)
    with values.at("--vllm-shards"):
        shards = values.whole(given.vllm_shards, 1, 10_000)
    with values.at("--vllm-seed"):
        seed = None if given.vllm_seed is None else values.whole(given.vllm_seed, 0)
    with values.at("--vllm-engine"):
        pinned = parse_assignments(given.vllm_engine, choice.extra_settings(asked))
    return Options(
        choice.backend_for(release, backend, lambda _: None),
        model,
        release,
        assumed,
        seconds,
        shards,
        seed,
        Path(given.vllm_out),
        pinned,
        given.vllm_strict,
        read_known(Path(given.vllm_known)) if given.vllm_known else (),
        tuple(given.vllm_plugin),
        baseline,
        transitions,
        renamed,
    )
