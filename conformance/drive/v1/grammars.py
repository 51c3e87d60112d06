"""In the core: a grammar is compiled when the trace says so, and not when a thread gets to it."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

FAILURE = "the trace has this grammar fail to compile"


class HeldCompiler:
    """It takes the place of the structured output manager's pool of threads."""

    def __init__(self, core: Any) -> None:
        self._held: dict[str, tuple[Future[Any], Callable[[], Any]]] = {}
        core.structured_output_manager.executor = self

    def submit(self, create: Callable[..., Any], request: Any, *rest: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._held[request.request_id] = future, partial(create, request, *rest)
        return future

    def compile(self, names: Iterable[str], fails: bool) -> None:
        # The core may have refused a request that was sent.
        for name in filter(self._held.__contains__, names):
            future, create = self._held.pop(name)
            if fails:
                future.set_exception(ValueError(FAILURE))
            else:
                future.set_result(create())

    def shutdown(self, **_: object) -> None:
        self._held.clear()
