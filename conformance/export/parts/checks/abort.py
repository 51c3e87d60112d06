from typing import Any

from conformance.export.parts.watching import Bug


def after_abort(call: Any) -> None:
    """An abort ends the request in the scheduler, with each of its children."""
    if alive := [each.request_id for each in call.requests if not each.is_finished()]:
        raise Bug(f"{call.name!r} was aborted, but the scheduler goes on with {alive}")
