"""What a V1 release offers, and which adapter drives it."""

from vllm import ModelRegistry
from vllm.v1.executor.multiproc_executor import WorkerProc

from conformance.backends import accelerator, models
from conformance.engines import StartCrashed
from conformance.engines.adapter import Adapter
from conformance.engines.observable import CONNECTOR_SETTINGS
from conformance.engines.topology import is_paired
from conformance.engines.v1.driver import last_words
from conformance.engines.v1.driver.async_front import AsyncAdapter
from conformance.engines.v1.driver.front import AVAILABLE
from conformance.engines.v1.driver.sync_front import SyncAdapter
from conformance.engines.v1.probes.connectors import any_connector, offloading
from conformance.engines.v1.probes.worker import WorkerOptions
from conformance.names import has
from conformance.observation.events import Failed
from conformance.observation.profile import Build, Setup
from conformance.trace.model import FRONTS

_MOST_SIM_WORKERS = 8
_GEMMA_4 = "Gemma4ForCausalLM"


def _architectures() -> set[str]:
    names = set(ModelRegistry.get_supported_archs())
    # Today's transformers gives Gemma 4 a config for each layer, which older releases cannot read.
    return names if has("ModelArchitectureConfig.__getitem__") else names - {_GEMMA_4}


def describe(version: str, backend: str) -> Build:
    is_observable = offloading.is_observable() and any_connector.is_observable()
    tunable = AVAILABLE if is_observable else AVAILABLE - CONNECTOR_SETTINGS
    return Build(
        version=version,
        backend=backend,
        fronts=FRONTS,
        presets=models.presets_among(_architectures()),
        settings=AVAILABLE,
        # On a device each drafter compiles kernels of its own, and we have never run one there.
        tunable=tunable - {"speculative_config"} if backend == "gpu" else tunable,
        slow_batches=backend == "cpu",
        has_core_process=True,
        most_workers={"sim": _MOST_SIM_WORKERS, "cpu": 1}.get(backend) or accelerator.count(),
    )


def start(setup: Setup, base: dict[str, object], backend: str, probe: str | None) -> Adapter:
    computes = backend != "sim"
    options = WorkerOptions(computes, computes and base.get("load_format") == "dummy", probe)
    last_words.listen()
    last_words.leave_if_start_fails(WorkerProc)
    try:
        if is_paired(setup.settings):
            # Older releases lack what it imports.
            from conformance.engines.v1.driver.pair import start_pair

            return start_pair(setup, base, options)
        return (AsyncAdapter if setup.front == "async" else SyncAdapter)(setup, base, options)
    except Exception:
        # Of another process's failure, vLLM tells this one only that there was one.
        for failure in last_words.take()[-1:]:
            assert isinstance(failure, Failed)
            raise StartCrashed(failure) from None
        raise
