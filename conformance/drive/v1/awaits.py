"""Awaits that really wait: a request is held at a send or in a thread until the trace says so."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from inspect import isroutine
from typing import Any

from conformance.observation.calls import RENDER, SEND, TOKENIZER

# Set in a client's task, and so in every task that its request starts.
HOLD: ContextVar["Hold | None"] = ContextVar("hold", default=None)
_SHORT = 0.05  # seconds
_OF_TOKENIZERS = ("token", "encode", "decode")


class Hold:
    def __init__(self, at: str, after: int) -> None:
        self.at, self._to_pass = at, after
        self._gate: asyncio.Future[None] | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self._gate and not self._gate.done())

    def release(self) -> None:
        self._to_pass = -1
        if self._gate and self.is_waiting:
            self._gate.set_result(None)

    async def reach(self, at: str) -> None:
        if at == self.at:
            self._to_pass -= 1
            if self._to_pass == -1:
                self._gate = asyncio.get_running_loop().create_future()
                await self._gate


async def before_send() -> None:
    """A message that waits for its socket is dropped if its sender is cancelled."""
    if hold := HOLD.get():
        await hold.reach(SEND)


def _kind_of(job: Callable[..., Any]) -> str:
    while isinstance(job, partial):
        job = job.func
    name = job.__name__ if isroutine(job) else ""
    return TOKENIZER if any(word in name for word in _OF_TOKENIZERS) else RENDER


class _Task(asyncio.Task[Any]):
    def __hash__(self) -> int:
        """So that a set of tasks is in an order that does not depend on their addresses."""
        return 0


class LoopWithNoThreads(asyncio.SelectorEventLoop):
    """What vLLM hands to a thread runs at the loop's next turn, so that a trace replays alike."""

    _skipped = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.set_task_factory(lambda loop, work, **options: _Task(work, loop=loop, **options))

    def run_in_executor(self, executor: object, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        async def call() -> Any:
            try:
                if hold := HOLD.get():
                    await hold.reach(_kind_of(func))
            except asyncio.CancelledError:
                # A thread that has begun goes on, and nobody hears how it ends.
                with suppress(Exception):
                    func(*args)
                raise
            return func(*args)

        return self.create_task(call())

    def time(self) -> float:
        return super().time() + self._skipped

    async def quiesce(self) -> None:
        """Yield until no other task can run. A short sleep ends now, and not when time says so."""
        await self._run_what_is_ready()
        timers: list[asyncio.TimerHandle] = self._scheduled  # type: ignore[attr-defined]
        if any(not each.cancelled() and each.when() < self.time() + _SHORT for each in timers):
            self._skipped += _SHORT
            await asyncio.sleep(0)
            await self._run_what_is_ready()

    async def _run_what_is_ready(self) -> None:
        while self._ready:  # type: ignore[attr-defined]
            await asyncio.sleep(0)
