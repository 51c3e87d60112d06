from typing import Any

from conformance.export.parts.given import LAST_ID, OWNER, TABLE, V0
from conformance.export.parts.watching import Bug

at_start: list[Any] = []


def entries(run: Any) -> list[Any]:
    if V0:
        parts = [run.engine, run.scheduler, run.scheduler.block_manager, run.runner]
    elif OWNER == "OutputProcessor":
        parts = [run.engine.output_processor]
    else:
        cache = run.scheduler.kv_cache_manager
        parts = [run.scheduler, cache, *cache.coordinator.single_type_managers]
        if hasattr(run, "engine"):
            parts += [run.engine, run.runner, run.runner.req_states]
    if not (owners := [p for p in parts if OWNER in [c.__name__ for c in type(p).__mro__]]):
        raise RuntimeError(f"found no {OWNER}")
    return [getattr(e, "request_id", e) for owner in owners for e in getattr(owner, TABLE)]


def begin(run: Any) -> None:
    at_start.extend(entries(run))


def at_end(run: Any) -> None:
    run.wind_up()  # a record of the last step alone would now be gone
    if kept := [e for e in entries(run) if e not in at_start and not str(e).startswith(LAST_ID)]:
        raise Bug(f"every request has ended, but {OWNER}.{TABLE} still holds {kept}")
