from typing import Any

from conformance.export.parts.watching import Bug


def on_batch(run: Any, batch: Any) -> None:
    """A draft can be verified only beside the token that it follows."""
    for name, drafts in batch.scheduled_spec_decode_tokens.items():
        if batch.num_scheduled_tokens[name] <= len(drafts):
            raise Bug(f"{name!r} has nothing to run but its drafts")
