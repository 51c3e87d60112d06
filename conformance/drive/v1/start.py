"""What a V1 release offers, and which adapter drives it."""

from functools import partial
from typing import Any

from vllm import ModelRegistry
from vllm.v1.executor.multiproc_executor import WorkerProc

from conformance.backends import accelerator, models
from conformance.backends.adapters import serve_seeded_adapters
from conformance.backends.weights import redraw_weights
from conformance.drive.adapter import Adapter
from conformance.drive.observable import CONNECTOR_SETTINGS
from conformance.drive.setup import Build, Setup
from conformance.drive.topology import is_paired, ranks_in
from conformance.drive.v1 import crash_file, surface
from conformance.drive.v1.async_front import AsyncAdapter
from conformance.drive.v1.front import AVAILABLE
from conformance.drive.v1.http import environment
from conformance.drive.v1.sync_front import SyncAdapter
from conformance.errors import StartCrashed
from conformance.observation.events import Failed
from conformance.probes.names import has
from conformance.probes.v1.connectors import any_connector, offloading
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.model import ENGINE_FRONTS, FRONTS, LACKING_ON, LATENT_PRESETS
from conformance.trace.routes import SERVER_FLAGS

_MOST_SIM_WORKERS = 8
_OF_RANKS = "BackgroundResources.scale_send_socket"  # from then on, only engines start waves


def _presets(backend: str) -> tuple[str, ...]:
    lacking = set(LACKING_ON[backend])
    if not has("ModelArchitectureConfig.__getitem__"):
        # Today's transformers gives it a config for each layer, which older releases cannot read.
        lacking.add("gemma4")
    if not has(models.LATENT_ATTENTION):
        lacking.update(LATENT_PRESETS)
    known = models.presets_among(ModelRegistry.get_supported_archs())
    return tuple(each for each in known if each not in lacking)


def describe(version: str, backend: str) -> Build:
    is_observable = offloading.is_observable() and any_connector.is_observable()
    tunable = AVAILABLE if is_observable else AVAILABLE - CONNECTOR_SETTINGS
    tunable |= set(SERVER_FLAGS)
    return Build(
        version=version,
        backend=backend,
        fronts=FRONTS if surface.has_app() else ENGINE_FRONTS,
        presets=_presets(backend),
        settings=AVAILABLE | set(SERVER_FLAGS),
        # On a device each drafter compiles kernels of its own, and we have never run one there.
        tunable=tunable - {"speculative_config"} if backend == "gpu" else tunable,
        slow_batches=backend == "cpu",
        has_core_process=True,
        most_workers={"sim": _MOST_SIM_WORKERS, "cpu": 1}.get(backend) or accelerator.count(),
        most_ranks=_MOST_SIM_WORKERS if backend != "gpu" and has(_OF_RANKS) else 1,
        plain=surface.plain(backend),
    )


def _seed_weights(of_model: bool, of_adapters: bool, worker: Any) -> None:
    if of_model:
        redraw_weights(worker.get_model())
    if of_adapters and worker.vllm_config.lora_config:
        serve_seeded_adapters(worker.model_runner.lora_manager)


def start(
    setup: Setup, base: dict[str, object], backend: str, probe: str | None, is_shown: bool
) -> Adapter:
    computes = backend != "sim"
    seeding = partial(_seed_weights, base.get("load_format") == "dummy", not probe)
    options = WorkerOptions(computes, probe, seeding if computes else None, is_shown)
    environment.leave()
    crash_file.listen()
    crash_file.leave_if_start_fails(WorkerProc)
    try:
        if is_paired(setup.settings):
            # Older releases lack what it imports.
            from conformance.drive.v1.pair import start_pair

            return start_pair(setup, base, options)
        if ranks_in(setup.settings) > 1:
            from conformance.drive.v1.ranks.adapter import RanksAdapter

            return RanksAdapter(setup, base, options)
        if setup.front == "http":
            from conformance.drive.v1.http.adapter import HttpAdapter

            return HttpAdapter(setup, base, options)
        return (AsyncAdapter if setup.front == "async" else SyncAdapter)(setup, base, options)
    except Exception:
        # Of another process's failure, vLLM tells this one only that there was one.
        for failure in crash_file.take()[-1:]:
            assert isinstance(failure, Failed)
            raise StartCrashed(failure) from None
        raise
