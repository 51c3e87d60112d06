"""A client of the server: it sends one add's request, and takes the response where it belongs."""

import asyncio
import json
from typing import Any

from conformance.drive.v1.awaits import HOLD, Hold
from conformance.drive.v1.http.bodies import as_whole
from conformance.drive.v1.http.connection import Connection
from conformance.drive.v1.http.engine_calls import CLIENT, EngineCall, exchange_of
from conformance.drive.v1.http.requests import Request
from conformance.observation.clients import EVENTS, SIBLING, Conversed, Parsers, Waiting, data_in
from conformance.trace.routes import REQUEST_ROUTES


class Conversation:
    def __init__(self, app: Any, request: Request, is_valid: bool) -> None:
        self.add, self._app, self._is_valid = request.add, app, is_valid
        self.calls: list[EngineCall] = []
        self.connections: list[Connection] = []
        self.has_hung_up = False
        self.hold = Hold(self.add.held_at, self.add.held_after)
        self._reference: Connection | None = None
        self._reads = asyncio.Event()
        if self.add.reads:
            self.read()
        self.task = asyncio.create_task(self._converse(request))

    @property
    def reads(self) -> bool:
        return self._reads.is_set()

    @property
    def standing(self) -> Waiting:
        calls = tuple(call.id for call in self.calls if call.is_sent)
        return Waiting(calls, not self.reads, self.hold.at * self.hold.is_waiting)

    @property
    def is_over(self) -> bool:
        """With nothing that it could be waiting for, it is over too, and has no answer."""
        if self.has_hung_up or self.task.done():
            return True
        is_running = any(call.is_open for call in self.calls)
        return self.reads and not (is_running or self.hold.is_waiting)

    def read(self) -> None:
        self._reads.set()

    def hang_up(self) -> None:
        self.has_hung_up = True
        self.task.cancel()
        for connection in self.connections:
            connection.hang_up()
        # A handler that waits for room in its socket wakes.
        self.read()

    def outcome(self, parsers: Parsers) -> Conversed:
        own = tuple(exchange_of(each) for each in self.connections if each is not self._reference)
        reference = exchange_of(self._reference) if self._reference else None
        return Conversed(self.add.id, own, reference, self.has_hung_up, self._is_valid, parsers)

    def _post(self, path: str, body: dict[str, Any]) -> Connection:
        add, number = self.add, len(self.connections)
        name = add.request_id or (f"{add.id}{SIBLING}{number}" if number else add.id)
        self.connections.append(Connection(self._app, path, body, self._reads, request_id=name))
        return self.connections[-1]

    async def _converse(self, request: Request) -> None:
        HOLD.set(self.hold)
        CLIENT.set(self)
        route, first = REQUEST_ROUTES[request.path], self._post(request.path, request.body)
        if self.add.twice:
            self._reference = self._post(route.like or request.path, as_whole(request.body))
        if (await first.closed()).status == 200 and route.then:
            await self._take_on(request.body, first.json(), *route.then)
        if self._reference:
            await self._reference.closed()

    async def _take_on(self, asked: Any, rendered: Any, path: str, derender: str = "") -> None:
        if "count" in rendered:
            await self._post(path, {"model": asked["model"], "tokens": rendered["tokens"]}).closed()
            return
        is_chat = isinstance(rendered, dict)
        each_prompt = [rendered] if is_chat else rendered
        generated = [self._post(path, each) for each in each_prompt]
        if any([(await each.closed()).status != 200 for each in generated]) or not derender:
            return
        prompts = [each["token_ids"] for each in each_prompt]
        body = {"model": asked["model"], "chat_request" if is_chat else "completion_request": asked}
        of_one = {"prompt_token_ids": prompts[0], "prompt_tokens": len(prompts[0])}
        if generated[0].media_type == EVENTS:
            await self._derender_stream(
                derender, body | of_one | {"stream": True}, generated[0].body
            )
        elif is_chat:
            await self._post(
                derender, body | of_one | {"generate_response": generated[0].json()}
            ).closed()
        else:
            body |= {"prompt_token_ids": prompts, "prompt_tokens": list(map(len, prompts))}
            body["generate_responses"] = [each.json() for each in generated]
            await self._post(derender, body).closed()

    async def _derender_stream(self, path: str, body: dict[str, Any], stream: bytearray) -> None:
        """Each choice has a state of its own."""
        states: dict[int, object] = {}
        for chunk in map(json.loads, (each for each in data_in(bytes(stream)) if each != "[DONE]")):
            if "error" in chunk:
                return
            for choice in chunk["choices"] or [None]:
                index, alone = (choice["index"], [choice]) if choice else (0, [])
                more = {"generate_chunk": chunk | {"choices": alone}}
                more["stream_state"] = states.get(index)
                if (reply := await self._post(path, body | more).closed()).status != 200:
                    return
                states[index] = reply.json()["stream_state"]
