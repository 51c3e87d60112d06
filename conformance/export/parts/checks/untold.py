from typing import Any

from conformance.export.parts.given import KIND, PENDING_TABLE, REACHES_END, V0
from conformance.export.parts.watching import Bug, scheduled, watch

# The model runner frees a request's state only when it is sent the ID as finished.
ran: list[Any] = []  # the requests that the runner has run
untold: list[Any] = []  # those of them that it has not been told are finished
overdue: list[Any] = []  # those that had ended when the latest decision began

if KIND == "late":

    def begin(run: Any) -> None:
        def on_decision(*_: Any) -> None:
            overdue[:] = [request for request in untold if request.is_finished()]

        watch(run.scheduler, "schedule", on_decision)


def on_batch(run: Any, batch: Any) -> None:
    finished = (batch.finished_requests_ids or ()) if V0 else batch.finished_req_ids
    untold[:] = [r for r in untold if not (r.is_finished() and r.request_id in finished)]
    if KIND == "late" and (late := [r.request_id for r in overdue if r in untold]):
        raise Bug(f"{late} had ended before this batch, but it does not say so")
    latest = {request.request_id: request for request in run.admitted}
    untold.extend(new := [latest[n] for n in scheduled(batch) if latest[n] not in ran])
    ran.extend(new)


if KIND == "lost" and not REACHES_END:

    def after_change(run: Any) -> None:
        ended = {request.request_id for request in untold if request.is_finished()}
        if lost := sorted(ended - set(getattr(run.scheduler, PENDING_TABLE))):
            raise Bug(
                f"{lost} ended, but the model runner has not been told and they are not in the "
                f"scheduler's {PENDING_TABLE}, so their state is never freed"
            )


def at_end(run: Any) -> None:
    if run.admitted[-1] not in ran:
        raise RuntimeError("the model runner's batches were not seen")
    if lost := [r.request_id for r in untold if r is not run.admitted[-1]]:
        raise Bug(f"{lost} ended and a later request has run, but the runner was never told")
