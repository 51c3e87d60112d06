"""How many processes and devices an engine takes."""

from math import prod

from conformance.drive.setup import Build, Setup
from conformance.trace.model import (
    LACKING_ON,
    NIXL_CONNECTORS,
    PRESETS,
    Settings,
    connector_in,
)

EXTENSIBLE_CACHE, RANKS = "enable_extensible_kv_cache", "data_parallel_size"


def devices_for(settings: Settings) -> int:
    sizes = (settings.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    return prod(size for size in sizes if isinstance(size, int))


def ranks_in(settings: Settings) -> int:
    return size if isinstance(size := settings.get(RANKS), int) else 1


def takes_sim(model: str | None, settings: Settings) -> bool:
    """Unless a backend is named, since no device runs it."""
    return model in LACKING_ON["gpu"] or ranks_in(settings) > 1


def has_worker_processes(settings: Settings) -> bool:
    return devices_for(settings) > 1 or settings.get("distributed_executor_backend") == "mp"


def is_paired(settings: Settings) -> bool:
    """Whether a prefill and a decode engine are started."""
    return connector_in(settings) in NIXL_CONNECTORS


def is_spread(setup: Setup, build: Build) -> bool:
    """Whether the engine has processes besides the engine server."""
    has_core_process = setup.front != "sync" and build.has_core_process
    return has_core_process or has_worker_processes(setup.settings)


def is_as_deployed(settings: Settings) -> bool:
    """With CUDA graphs, or with the cache that vLLM sizes by the free memory."""
    return settings.get("enforce_eager") is False or bool(settings.get(EXTENSIBLE_CACHE))


def is_small(model: str, build: Build) -> bool:
    """Whether its engines take so little of a device that several fit. V0 takes it all."""
    return model in PRESETS and build.has_core_process


def needs_own_process(setup: Setup, build: Build) -> bool:
    """One that has run an engine cannot fork another's processes, and keeps some device memory."""
    may_fill_device = not is_small(setup.model, build) or is_as_deployed(setup.settings)
    return is_spread(setup, build) or (build.backend == "gpu" and may_fill_device)
