"""One file for each connector, which needs no mention anywhere else.

It names vLLM's class in `CONNECTOR` and its model in `KIND`, and has a `SchedulerSide` and a
`WorkerSide` as described here.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, Protocol

from conformance.engines import Unsupported
from conformance.observation.snapshot import Pool


class SchedulerSide(Protocol):
    """Made from the scheduler, a function that takes events, and a `Pace`."""

    @property
    def is_transferring(self) -> bool: ...

    def pools(self) -> tuple[Pool, ...]: ...


class WorkerSide(Protocol):
    """Made from the model runner, whether that computes, and a function that takes events."""

    def reset(self) -> None:
        """End every transfer, and drop what the next scheduler would be told of them."""


@cache
def _known() -> dict[str, Any]:
    modules = (import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__))
    return {module.CONNECTOR: module for module in modules}


def probes_for(connector: object) -> Any:
    known = _known()
    if (name := type(connector).__name__) not in known:
        raise Unsupported(f"cannot observe {name}: of the connectors, only {', '.join(known)}")
    return known[name]
