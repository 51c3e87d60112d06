"""Count violations on vLLM's own `/metrics`, from what every watched process has reported."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, multiprocess
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from conformance.check.invariants import INVARIANTS
from conformance.watch import spool
from conformance.watch.guard import Guard
from conformance.watch.reporter import reporter

_PREFIX = "vllm_conformance_"


class _Collector:
    def __init__(self, guard: Guard) -> None:
        self._families = guard(lambda: list(self._read(reporter().stem.parent)))

    def describe(self) -> list[Any]:
        return []

    def collect(self) -> list[Any]:
        return self._families() or []

    @staticmethod
    def _read(folder: Path) -> Iterator[Any]:
        statuses = [status for _, status in spool.statuses_in(folder)]
        counts = Counter(dict.fromkeys(INVARIANTS, 0))
        for sighting in (each for status in statuses for each in status["sightings"]):
            counts[sighting["signature"][0]] += sighting["count"]
        violations = CounterMetricFamily(
            f"{_PREFIX}violations", "Violations of each invariant.", labels=["invariant"]
        )
        for invariant, count in counts.items():
            violations.add_metric([invariant], count)
        yield violations
        transitions = sum(status["transitions"] for status in statuses)
        yield CounterMetricFamily(f"{_PREFIX}transitions", "Transitions checked.", transitions)
        lost = sum(len(status["lost"]) for status in statuses)
        yield GaugeMetricFamily(f"{_PREFIX}lost_probes", "Probes that were switched off.", lost)


def publish() -> None:
    guard = Guard("the metrics")
    REGISTRY.register(collector := _Collector(guard))
    # With several API servers, vLLM makes a registry of its own.
    guard.intercept(
        multiprocess.MultiProcessCollector,
        "__init__",
        lambda _, registry, *__, **___: registry and registry.register(collector),
    )
