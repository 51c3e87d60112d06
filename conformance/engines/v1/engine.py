"""What a V1 release offers, and which adapter drives it."""

from vllm import ModelRegistry

from conformance.backends import accelerator, models
from conformance.engines.adapter import Adapter
from conformance.engines.observable import OFFLOADING_SETTINGS
from conformance.engines.v1 import offloading
from conformance.engines.v1.async_front import AsyncAdapter
from conformance.engines.v1.front import AVAILABLE
from conformance.engines.v1.sync_front import SyncAdapter
from conformance.engines.v1.worker import WorkerOptions
from conformance.observation import Build, Setup
from conformance.trace.model import FRONTS, PRESETS

_MOST_SIM_WORKERS = 8


def describe(version: str, backend: str) -> Build:
    tunable = AVAILABLE if offloading.is_observable() else AVAILABLE - OFFLOADING_SETTINGS
    return Build(
        version=version,
        backend=backend,
        fronts=FRONTS,
        presets=models.presets_among(ModelRegistry.get_supported_archs()),
        settings=AVAILABLE,
        # Only the sim worker can draft tokens for any model.
        tunable=tunable if backend == "sim" else tunable - {"speculative_config"},
        slow_batches=backend == "cpu",
        has_core_process=True,
        most_workers={"sim": _MOST_SIM_WORKERS, "cpu": 1}.get(backend) or accelerator.count(),
    )


def start(setup: Setup, base: dict[str, object], backend: str, probe: str | None) -> Adapter:
    computes = backend != "sim"
    options = WorkerOptions(computes, computes and setup.model in PRESETS, probe)
    return (AsyncAdapter if setup.front == "async" else SyncAdapter)(setup, base, options)
