"""A client of `AsyncLLM`: it holds one request's stream, and reads it or does not."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from vllm import PoolingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError

from conformance.drive.v1 import grammars
from conformance.drive.v1.awaits import HOLD, Hold
from conformance.drive.v1.front import prompt_of
from conformance.observation.calls import RENDER, SEND
from conformance.observation.events import Received
from conformance.observation.facts import DELTA
from conformance.observation.tokens import Tokens
from conformance.probes.hooks import watch
from conformance.trace.ops import Add


class Given(NamedTuple):
    """A request, in vLLM's terms."""

    prompt: object
    params: Any
    routing: dict[str, object]


class Stream:
    def __init__(
        self, engine: Any, add: Add, tokens: Tokens, given: Given, on_output: Callable[[Any], None]
    ) -> None:
        self.add, self._engine = add, engine
        self.has_failed = False  # later releases raise a grammar's failure, and give no output
        self.hold = Hold(SEND if add.held_at == SEND else RENDER * add.is_held, add.held_after)
        self._inputs: asyncio.Queue[Any] = asyncio.Queue()
        self._reads = asyncio.Event()
        if add.reads:
            self.read()
        if add.resumable:
            self.append(tokens, None)
        prompt = self._more_input() if add.resumable else given.prompt
        if isinstance(given.params, PoolingParams):
            outputs = engine.encode(prompt, given.params, add.id, **given.routing)
        else:
            routing = given.routing | {"data_parallel_rank": add.rank}
            outputs = engine.generate(prompt, given.params, add.id, **routing)
        self.task = asyncio.create_task(self._take(outputs, on_output))

    @property
    def reads(self) -> bool:
        return self._reads.is_set()

    def append(self, tokens: Tokens, params: Any) -> None:
        self._inputs.put_nowait(StreamingInput(prompt_of(tokens, self.add, self._engine), params))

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
        HOLD.set(self.hold)
        # Asking for the first output is what sends the request, so every client gets that one.
        async with aclosing(outputs):
            try:
                async for output in outputs:
                    on_output(output)
                    await self._reads.wait()
            except VLLMValidationError as error:
                if grammars.FAILURE not in str(error):
                    raise
                self.has_failed = True

    async def _more_input(self) -> AsyncGenerator[Any, None]:
        while given := await self._inputs.get():
            yield given


class LateSession(Stream):
    """The ledger must know when a session awaits input, so it hears of outputs as they are queued.

    What the client then reads of them is told apart from that.
    """

    def __init__(
        self, engine: Any, add: Add, tokens: Tokens, given: Given, on_output: Callable[[Any], None]
    ) -> None:
        self._on_output = on_output
        self._has_queue = False
        self._received = Received(add.id, 0, ())
        watch(engine.output_processor, "add_request", before=self._watch_queue)
        super().__init__(engine, add, tokens, given, self._receive)

    @property
    def received(self) -> Received | None:
        return self._received if self._reads.is_set() and not self.task.cancelled() else None

    def _watch_queue(self, request: Any, *, queue: Any) -> None:
        if not self._has_queue and request.external_req_id == self.add.id:
            self._has_queue = True
            watch(queue, "put", before=self._queued)

    def _queued(self, output: Any) -> None:
        if not isinstance(output, Exception):
            self._on_output(output)

    def _receive(self, output: Any) -> None:
        name, answers, tokens = self._received
        for child in output.outputs:
            answers += bool(child.finish_reason)
            tokens = (*(tokens if self.add.outputs == DELTA else ()), *child.token_ids)
        self._received = Received(name, answers, tokens)
