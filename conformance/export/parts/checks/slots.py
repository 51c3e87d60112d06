from typing import Any

from conformance.export.parts.given import KIND, PENDING_TABLE, V0
from conformance.export.parts.watching import Bug, scheduled


def either(owner: Any, name: str, other_name: str) -> Any:
    return getattr(owner, name if hasattr(owner, name) else other_name)


def slots(runner: Any) -> tuple[dict[str, list[int]], list[int], int]:
    """The model runner's slots of each request, its free list, and how many slots it has."""
    if V0:
        cache = runner.model.mamba_cache
        owner = runner.model if isinstance(cache, tuple) else cache
        table = either(owner, "mamba_cache_indices_mapping", "cache_indices_mapping")
        held = {name: list(by_sequence.values()) for name, by_sequence in table.items()}
        capacity = either(owner, "mamba_cache", "_mamba_cache")[0].shape[1]
        if hasattr(owner, "_first_free_index_in_mamba_cache"):  # it keeps no free list
            taken = {slot for each in held.values() for slot in each}
            return held, [slot for slot in range(capacity) if slot not in taken], capacity
        return held, owner.free_cache_indices, capacity
    else:
        rows = runner.req_states
        held = {name: [row] for name, row in rows.req_id_to_index.items()}
        return held, rows.free_indices, rows.max_num_reqs


just_ran: list[str] = []

if KIND == "missing":

    def on_batch(run: Any, batch: Any) -> None:
        just_ran[:] = scheduled(batch)


def after_change(run: Any) -> None:
    """Each running request has its own slot, and gives it back once when it ends."""
    if KIND == "leaked":
        live = [request.request_id for request in run.admitted if not request.is_finished()]
        live += getattr(run.scheduler, PENDING_TABLE)
        if leaked := [name for name in slots(run.runner)[0] if name not in live]:
            raise Bug(f"{leaked} ended and still hold a slot, with no release pending")
    elif KIND == "missing":
        if without := [name for name in just_ran if not slots(run.runner)[0].get(name)]:
            raise Bug(f"{without} ran in the last batch, and have no slot after it")
    else:
        held, free, capacity = slots(run.runner)
        if sorted(sum(held.values(), list(free))) != list(range(capacity)):
            raise Bug(
                f"each of {capacity} slots should be free or held, once: "
                f"free are {sorted(free)}, and held are {held}"
            )
