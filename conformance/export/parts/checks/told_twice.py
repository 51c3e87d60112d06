from collections import Counter
from typing import Any

from conformance.export.parts.given import V0
from conformance.export.parts.watching import Bug, watch

# The model runner is sent an ID as finished once for each request that ended.
told: Counter[str] = Counter()
this_decision: set[str] = set()  # one may feed several batches, each with the same IDs


def begin(run: Any) -> None:
    watch(run.scheduler, "schedule", lambda *_: this_decision.clear())


def on_batch(run: Any, batch: Any) -> None:
    finished = (batch.finished_requests_ids or ()) if V0 else batch.finished_req_ids
    told.update(name for name in finished if name not in this_decision)
    this_decision.update(finished)
    for name in finished:
        ended = sum(r.is_finished() for r in run.admitted if r.request_id == name)
        if told[name] > ended:
            raise Bug(f"{name!r} is reported {told[name]} times, and ended {ended} times")
