"""How many processes and devices an engine takes."""

from math import prod

from conformance.observation import Build, Setup
from conformance.trace.model import Settings


def devices_for(settings: Settings) -> int:
    sizes = (settings.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    return prod(size for size in sizes if isinstance(size, int))


def has_worker_processes(settings: Settings) -> bool:
    return devices_for(settings) > 1 or settings.get("distributed_executor_backend") == "mp"


def is_spread(setup: Setup, build: Build) -> bool:
    """Whether the engine has processes besides the host's."""
    has_core_process = setup.front == "async" and build.has_core_process
    return has_core_process or has_worker_processes(setup.settings)
