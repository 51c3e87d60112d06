"""Which settings we can observe an engine under, and what vLLM made of those it was given."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from math import prod
from typing import Any

from conformance.engines import EngineError
from conformance.trace.model import Settings

_OTHER_PROCESS = "the probes do not reach workers in other processes"
_OTHER_HOLDER = "a connector holds blocks where the probes cannot count them"
_OTHER_WORKER = "it puts another worker in place of the one that the probes watch"

# For each setting, the values that leave the engine observable, and why others do not.
_UNOBSERVABLE: dict[str, tuple[tuple[object, ...], str]] = {
    "tensor_parallel_size": ((1,), _OTHER_PROCESS),
    "pipeline_parallel_size": ((1,), _OTHER_PROCESS),
    "data_parallel_size": ((1,), _OTHER_PROCESS),
    "decode_context_parallel_size": ((1,), _OTHER_PROCESS),
    "prefill_context_parallel_size": ((1,), _OTHER_PROCESS),
    "distributed_executor_backend": (("uni",), _OTHER_PROCESS),
    "worker_use_ray": ((False,), _OTHER_PROCESS),
    "engine_use_ray": ((False,), _OTHER_PROCESS),
    "kv_transfer_config": ((), _OTHER_HOLDER),
    "ec_transfer_config": ((), _OTHER_HOLDER),
    "kv_offloading_size": ((), _OTHER_HOLDER),
    "speculative_model": ((), _OTHER_WORKER),
}


def refuse_unobservable(settings: Settings) -> None:
    for name, value in settings.items():
        if name in _UNOBSERVABLE and value not in _UNOBSERVABLE[name][0]:
            raise EngineError(
                f"cannot observe an engine with {name} = {value!r}: {_UNOBSERVABLE[name][1]}"
            )


def devices_for(settings: Settings) -> int:
    sizes = (settings.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    return prod(size for size in sizes if isinstance(size, int))


def names_of(engine_args: type[Any]) -> frozenset[str]:
    return frozenset(field.name for field in fields(engine_args))


def altered(
    requested: Settings,
    available: frozenset[str],
    configs: Sequence[object],
    resolved: Mapping[str, object],
) -> tuple[tuple[str, str], ...]:
    """What the engine lacks or changed. `resolved` has those that its configs keep otherwise."""
    changes = []
    for name, value in requested.items():
        if name not in available:
            changes.append((name, f"this vLLM lacks {name}"))
            continue
        kept = [getattr(config, name) for config in configs if hasattr(config, name)]
        actual = resolved.get(name, kept[0] if kept else value)
        if isinstance(value, int | str) and isinstance(actual, int | str) and actual != value:
            changes.append((name, f"the engine changed {name} from {value!r} to {actual!r}"))
    return tuple(changes)
