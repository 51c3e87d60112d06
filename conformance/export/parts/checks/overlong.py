from typing import Any

from conformance.export.parts.watching import Bug, scheduled


def on_batch(run: Any, batch: Any) -> None:
    """A prompt that is longer than max_model_len may be refused or dropped, but must not run."""
    latest = {request.request_id: request for request in run.admitted}
    limit = run.config.model_config.max_model_len
    for name in scheduled(batch):
        if (length := len(latest[name].prompt_token_ids)) > limit:
            raise Bug(f"{name!r} has {length} prompt tokens and runs, with max_model_len {limit}")
