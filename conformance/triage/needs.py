"""What a finding needs: take each setting and each sort of operation away, and replay.

A trace's traits are spelled `scheduling_policy=priority`, `kv_offloading_size`, `abort`, `add.n`,
`add.params.logprobs`, `connector`, `async front`, `http front` and `pool pressure`. Fixtures store
them, so the spellings stay.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import chain, count
from math import inf
from typing import Any

from conformance.check.violations import Signature
from conformance.drive.observable import CONNECTOR_SETTINGS
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.budget import Budget
from conformance.run.replay import CANNOT_RUN, shows
from conformance.trace.model import OFFLOADER, Settings, Trace, connectors_in
from conformance.trace.ops import OP_NAMES, TABLES, Add, Finish, Op, Pause, Step

_POOL, PRESSURE = "num_gpu_blocks_override", "pool pressure"
_ROOMY_TIMES = 16
# Without these vLLM would size the engine from the machine, and the trace would not travel.
SIZES = {"block_size", "max_model_len", "max_num_seqs", _POOL}
# Each is a shorter way to write several operations.
_REPEATS = {"count", "times"}
_OPTIONS, _POLICY = "kv_connector_extra_config", "kv_load_failure_policy"
_TRANSFER, _INSIDE = "kv_transfer_config", "connectors"
_IMAGE_CACHE = "mm_processor_cache_gb"
CONNECTOR = "connector"


def without_setting(settings: Settings, name: str) -> Settings:
    # The connector's options mean nothing without it.
    gone = CONNECTOR_SETTINGS if name == "kv_offloading_size" else {name}
    return {key: value for key, value in settings.items() if key not in gone}


def traits(trace: Trace) -> dict[str, Trace]:
    """Each, with the trace as it would be without it."""
    return {
        **{trait: replace(trace, engine=rest) for trait, rest in _of_settings(trace.engine)},
        **({"async front": replace(trace, front="sync")} if trace.front != "sync" else {}),
        **(_of_server(trace) if trace.front == "http" else {}),
        **{trait: replace(trace, ops=rest) for trait, rest in _with_pauses(trace.ops).items()},
    }


def _of_server(trace: Trace) -> dict[str, Trace]:
    """A server renders every image, and caches it unless it is told not to."""
    found = {"http front": replace(trace, front="async")}
    if trace.engine.get(_IMAGE_CACHE) != 0 and any(
        type(op) is Add and op.images for op in trace.ops
    ):
        found[_IMAGE_CACHE] = replace(trace, engine=trace.engine | {_IMAGE_CACHE: 0})
    return found


def _of_settings(settings: Settings) -> Iterator[tuple[str, Settings]]:
    if not CONNECTOR_SETTINGS.isdisjoint(settings):
        yield CONNECTOR, without_setting(settings, "kv_offloading_size")
    if OFFLOADER in connectors_in(settings):
        yield "kv_offloading_size", without_setting(settings, "kv_offloading_size")
    for name, value in settings.items():
        if name == _POOL and isinstance(value, int):
            yield PRESSURE, {**settings, name: _ROOMY_TIMES * value}
        elif name == _TRANSFER and isinstance(value, dict):
            if policy := value.get(_POLICY):
                yield _spelled(_POLICY, policy), {**settings, name: without_setting(value, _POLICY)}
            for option, chosen in value.get(_OPTIONS, {}).items():
                rest = {**value, _OPTIONS: without_setting(value[_OPTIONS], option)}
                yield _spelled(option, chosen), {**settings, name: rest}
            for trait, inside in _of_each(value.get(_OPTIONS, {}).get(_INSIDE, ())):
                yield trait, {**settings, name: {**value, _OPTIONS: {_INSIDE: inside}}}
        elif name not in SIZES:
            yield _spelled(name, value), without_setting(settings, name)


def _of_each(connectors: list[Settings]) -> Iterator[tuple[str, list[object]]]:
    """The options of a `MultiConnector`'s connectors."""
    for place, connector in enumerate(connectors):
        for trait, rest in _of_settings({_TRANSFER: connector}):
            if _TRANSFER in rest:
                yield trait, [*connectors[:place], rest[_TRANSFER], *connectors[place + 1 :]]


def _spelled(name: str, value: object) -> str:
    """A choice is part of the trait, and an amount is not."""
    return f"{name}={str(value).lower()}" if isinstance(value, bool | str | None) else name


def _with_pauses(ops: tuple[Op, ...]) -> dict[str, tuple[Op, ...]]:
    """A pause that clears the caches makes a forced reset, and counts as one."""
    found = dict(_of_operations(ops))
    if any(isinstance(op, Pause) and op.clears for op in ops):
        for trait in ("reset_prefix_cache", "reset_prefix_cache.force"):
            rest = found.get(trait, ops)
            found[trait] = tuple(
                Pause(op.mode, generation=op.generation) if isinstance(op, Pause) else op
                for op in rest
            )
    return found


def _of_operations(ops: tuple[Op, ...]) -> Iterator[tuple[str, tuple[Op, ...]]]:
    for kind in dict.fromkeys(map(type, ops)):
        if kind not in (Add, Step, Finish):
            yield OP_NAMES[kind], tuple(op for op in ops if type(op) is not kind)
        own = [(place, op) for place, op in enumerate(ops) if type(op) is kind]
        for field in fields(kind):
            name, plain = field.name, field.default
            if name not in (*_REPEATS, *TABLES) and isinstance(plain, int | str | tuple | None):
                change: dict[str, Any] = {name: plain}
                without = {
                    at: replace(op, **change) for at, op in own if getattr(op, name) != plain
                }
                if without:
                    yield f"{OP_NAMES[kind]}.{name}", tuple(map(without.get, count(), ops))
    keyed = [dict(op.without_keys()) if type(op) is Add else {} for op in ops]
    for key in dict.fromkeys(chain.from_iterable(keyed)):
        yield f"add.{key}", tuple(rest.get(key, op) for op, rest in zip(ops, keyed, strict=True))


def still_shows(
    engine: SupervisedEngine, trace: Trace, signature: Signature, *, as_first: bool = False
) -> bool:
    """For a changed trace or engine, where one that cannot run at all does not show it."""
    try:
        return shows(engine, trace, signature, as_first=as_first)
    except CANNOT_RUN:
        return False


def needs_of(
    engine: SupervisedEngine, trace: Trace, signature: Signature, seconds: float = inf
) -> tuple[str, ...] | None:
    """None if the budget runs out."""
    budget, needs = Budget(engine, seconds), []
    for trait, without in traits(trace).items():
        if budget.is_spent:
            return None
        if not still_shows(engine, without, signature):
            needs.append(trait)
    return tuple(sorted(needs))


def lacking(has: Iterable[str], needs: Iterable[str]) -> list[str]:
    """Whether a pool is under pressure, only a replay can tell."""
    return sorted(set(needs).difference(has, [PRESSURE]))
