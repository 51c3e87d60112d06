"""A client of `AsyncLLM`: it holds one request's stream, and reads it or does not."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.engine.protocol import StreamingInput

from conformance.engines.v1.driver.front import prompt_of
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Add


class Stream:
    def __init__(
        self, engine: Any, add: Add, tokens: Tokens, params: Any, on_output: Callable[[Any], None]
    ) -> None:
        self.add = add
        self._inputs: asyncio.Queue[Any] = asyncio.Queue()
        self._reads = asyncio.Event()
        if add.reads:
            self.read()
        self.append(tokens, None)
        prompt = self._more_input() if add.resumable else prompt_of(tokens, add.salt)
        outputs = engine.generate(prompt, params, add.id, priority=add.priority)
        self.task = asyncio.create_task(self._take(outputs, on_output))

    def append(self, tokens: Tokens, params: Any) -> None:
        self._inputs.put_nowait(StreamingInput(prompt_of(tokens, self.add.salt), params))

    def end_input(self) -> None:
        self._inputs.put_nowait(None)

    def read(self) -> None:
        self._reads.set()

    def hang_up(self) -> None:
        """As a server does when the connection closes."""
        self.task.cancel()

    async def _take(
        self, outputs: AsyncGenerator[Any, None], on_output: Callable[[Any], None]
    ) -> None:
        # Asking for the first output is what sends the request, so every client gets that one.
        async with aclosing(outputs):
            async for output in outputs:
                on_output(output)
                await self._reads.wait()

    async def _more_input(self) -> AsyncGenerator[Any, None]:
        while given := await self._inputs.get():
            yield given
