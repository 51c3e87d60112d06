import traceback
from typing import Any

from conformance.export.parts.given import V0
from conformance.export.parts.watching import Bug, watch

freed: list[Any] = []


def begin(run: Any) -> None:
    if V0:
        watch(run.scheduler.block_manager, "free", on_free)
    else:
        watch(run.scheduler.kv_cache_manager, "free", on_free)
        watch(run.scheduler.kv_cache_manager, "pop_blocks_for_free", on_free)


def on_free(ended: Any) -> None:
    """The scheduler should ask its cache manager once to free what has ended."""
    if ended.is_finished():
        if any(ended is earlier for earlier in freed):
            callers = " > ".join(frame.name for frame in traceback.extract_stack()[-5:-2])
            name = ended.seq_id if V0 else ended.request_id
            raise Bug(f"{name!r} is freed a second time, by {callers}")
        freed.append(ended)


def at_end(run: Any) -> None:
    if not freed:
        raise RuntimeError("the cache manager was not seen to free anything")
