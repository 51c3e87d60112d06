"""Helpers that the exported checks and drivers share."""

from collections.abc import Callable
from typing import Any

from conformance.export.parts.given import V0


class Bug(BaseException):
    """Not an Exception, so that vLLM does not catch it on its way out."""


def watch(owner: Any, method: str, before: Callable[..., object]) -> None:
    """Show each call's first argument to `before`, and change nothing."""
    original = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        before(*[*args, *kwargs.values()][:1])
        return original(*args, **kwargs)

    setattr(owner, method, watched)


def scheduled(batch: Any) -> list[str]:
    return list((batch.request_ids_to_seq_ids or ()) if V0 else batch.num_scheduled_tokens)
