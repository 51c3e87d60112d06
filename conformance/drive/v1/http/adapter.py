"""Drive vLLM's app: an add is a client's request, and the other operations are the operator's."""

import asyncio
import gc
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from conformance.drive.setup import Setup
from conformance.drive.v1.async_front import AsyncAdapter
from conformance.drive.v1.http import operator
from conformance.drive.v1.http.app import Server
from conformance.drive.v1.http.connection import CURRENT, Connection
from conformance.drive.v1.http.conversation import Conversation
from conformance.drive.v1.http.engine_calls import (
    CALL,
    EngineCall,
    exchange_of,
    failure_of,
    is_failed_grammar,
    watch_calls,
)
from conformance.drive.v1.http.parts import FromCore, Sending, Unsent, cut
from conformance.drive.v1.http.requests import Requests
from conformance.observation.calls import AbortRequests, Serve
from conformance.observation.clients import Conversed, Dropped, Load, Parsers, Sent, Waiting
from conformance.observation.events import Called, Event, Logged, Metrics, Observation, Output
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.probes import request_tables
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import (
    Abort,
    Add,
    CallMethod,
    LoadAdapter,
    Op,
    Pause,
    Read,
    Release,
    RemoveAdapter,
    ShutDown,
)
from conformance.trace.routes import MODEL
from conformance.trace.surface import CALLS


def _note_exception(error: BaseException) -> None:
    if connection := CURRENT.get():
        connection.note(error)


class HttpAdapter(AsyncAdapter):
    events: list[Any]  # with the marks that `cut` takes out

    def __init__(self, setup: Setup, base: dict[str, object], options: WorkerOptions) -> None:
        super().__init__(setup, base, options)
        engine = self._engine
        self._server = Server(setup, engine, self._tasks, _note_exception)
        self._requests = Requests(setup, engine, self.profile, self._server.paths)
        flags = ("reasoning_parser", "tool_call_parser")
        self._parsers = Parsers(*(bool(setup.settings.get(each)) for each in flags))
        self._conversations: dict[str, Conversation] = {}
        self._by_external_id: dict[str, EngineCall] = {}
        self._sent_last: EngineCall | None = None
        self._crashes: list[BaseException] = []
        self._served = operator.ServedAdapters(self._adapters)
        routed = (name for name, call in CALLS.items() if call.path in self._server.paths)
        self.profile = self.profile._replace(
            methods=(*dict.fromkeys([*self.profile.methods, *routed]),),
            paths=frozenset(self._server.paths),
        )
        for method in ("generate", "encode"):
            watch_calls(engine, method, self._note_call_output, self._note_end)

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        before, self._sent_last = self._seen, None
        # A generator that the app abandons aborts its request once it is collected.
        gc.disable()
        try:
            if type(op) is ShutDown:
                return self._shut_down(op)
            seen = cut(super().apply(op, tokens), before)
        finally:
            gc.enable()
        return seen._replace(events=(*seen.events, *self._closing)) if seen.snapshot else seen

    def tables_holding(self, names: Collection[str]) -> request_tables.Tables:
        ours = {name: call.id for name, call in self._by_external_id.items() if call.id in names}
        tables = super().tables_holding({*names, *ours})
        return {table: tuple(ours.get(n, n) for n in held) for table, held in tables.items()}

    def _fronts(self) -> Sequence[object]:
        return self._engine, *self._server.parts()

    async def _reset(self) -> None:
        for conversation in self._conversations.values():
            conversation.hang_up()
            conversation.hold.release()
            for connection in conversation.connections:
                connection.handler.cancel()
        if self._conversations:
            self._conversations = {}
            await self._loop.quiesce()
            gc.collect()
        await super()._reset()
        self._by_external_id, self._crashes = {}, []
        self._served.forget()
        await self._server.renew()

    def _called(self, op: Op, tokens: Tokens) -> Called:
        self._closing: list[Event] = []
        if type(op) is Add and self._is_carried(op, tokens):
            return Called(Serve())
        if type(op) is Release and op.id in self._conversations:
            return Called(Serve())
        if type(op) is Abort and op.id in self._conversations:
            aborted = () if op.hang_up else self._with_ids_of(op.id)
            return Called(AbortRequests(tuple(c.id for c in aborted), op.hang_up, op.mid_step))
        return super()._called(op, tokens)

    def _is_carried(self, add: Add, tokens: Tokens) -> bool:
        return self._served.can_name(add.adapter) and self._requests.carries(add, tokens)

    def _with_ids_of(self, client: str) -> list[EngineCall]:
        """Other clients may have given the same."""
        wanted = {call.external_id for call in self._conversations[client].calls if call.is_open}
        calls = (call for each in self._conversations.values() for call in each.calls)
        return [c for c in calls if c.is_open and c.is_sent and c.external_id in wanted]

    async def _act(self, op: Op, tokens: Tokens) -> None:
        match op:
            case Add() if self._is_carried(op, tokens):
                await self._converse(op, tokens)
            case Read() if op.id in self._conversations:
                self._conversations[op.id].read()
            case Release() if op.id in self._conversations:
                self._conversations[op.id].hold.release()
            case Abort(hang_up=True) if op.id in self._conversations:
                self._conversations[op.id].hang_up()
            case Abort():
                is_served = op.id in self._conversations
                ids = [call.external_id for call in self._with_ids_of(op.id)] if is_served else []
                if op.hang_up or not await self._ask_server(operator.abort(ids or [op.id])):
                    await super()._act(op, tokens)
            case _:
                await super()._act(op, tokens)

    async def _converse(self, add: Add, tokens: Tokens) -> None:
        if add.adapter and not self._served.has(add.adapter):
            load = self._adapters.loaded.get(add.adapter, LoadAdapter(add.adapter))
            await self._ask_server(self._served.change(load, self._server.app))
        model = LoadAdapter(add.adapter).identity[0] if add.adapter else MODEL
        profile, request = self.profile, self._requests.of(add, tokens, model)
        is_valid = profile.admits(add.prompt) and profile.admits_images(add.images)
        is_valid &= not (add.needs_http or add.params or profile.may_refuse)
        self.events.append(Sent(request.path, request.body))
        self._conversations[add.id] = Conversation(self._server.app, request, is_valid)
        if add.hang_up_after is not None:
            for _ in range(add.hang_up_after):
                await asyncio.sleep(0)
            self._conversations[add.id].hang_up()

    async def _operate(self, op: Any) -> Any:
        if isinstance(op, LoadAdapter | RemoveAdapter):
            request = self._served.change(op, self._server.app)
        else:
            request = operator.request_for(op, self._is_asleep)
        if not (reply := await self._ask_server(request)):
            return await super()._operate(op)
        if type(op) is CallMethod and op.method == "get_metrics":
            return _metrics_in(reply.body.decode())
        return reply.status if type(op) is not Pause else None

    async def _ask_server(self, request: operator.Request | None) -> Connection | None:
        """None if this server has no route for it."""
        if not request or request.path not in self._server.paths:
            return None
        reply = Connection(self._server.app, request.path, request.body, query=request.query)
        await self._while_alive(reply.handler)
        if reply.raised and (reply.status or 500) >= 400:
            raise reply.raised
        self.events.append(Conversed("the operator", (exchange_of(reply),)))
        return reply

    def _before_send(self, request: Any) -> None:
        if not (call := CALL.get()):
            super()._before_send(request)
            return
        called = None if call is self._sent_last else Called(Release(call.id))
        if not call.is_sent:
            called, call.is_sent = call.called, True
            call.may_be_rejected |= self._rejects_adds
            self._by_external_id[call.external_id] = call
            self._compiling.pop(call.id, None)
            self._outputs.expect(call.id, call.facts.outputs)
        if call.facts.grammar:
            self._compiling.setdefault(call.id, []).append(request.request_id)
        self._sent_last = call
        self.events.append(Sending(request.request_id, called))

    def _note_call_output(self, call: EngineCall, output: Any) -> None:
        self._outputs.note((output,), self.profile.pools, call.id)

    def _note_end(self, call: EngineCall, error: Exception | None) -> None:
        failure = failure_of(error) if error else None
        if not call.is_sent:
            self._by_external_id[call.external_id] = call
            call.has_failed = bool(failure and not failure.is_deliberate)
            self.events.append(Unsent((call.called, failure or Dropped(call.id))))
        elif error and is_failed_grammar(error):
            call.has_failed = True
            self.events.append(Output(call.id, 0, (), "error", True))
        elif not failure or (failure.is_deliberate and call.may_be_rejected):
            self.events.append(Dropped(call.id))
        elif error:
            call.has_failed = True
            self._crashes.append(error)

    def _note_core(self, events: Sequence[Event], snapshot: Snapshot | None) -> None:
        self.events.append(FromCore(events, snapshot))

    def _note_logged(self, event: Event) -> None:
        if type(event) is Logged:
            named = (each._replace(id=self._id_in_ledger(each.id)) for each in event.finished)
            event = event._replace(finished=tuple(named))
        self.events.append(event)

    def _id_in_ledger(self, external_id: str) -> str:
        if call := self._by_external_id.get(external_id):
            return "" if call.facts.shares_id else call.id
        return external_id

    async def _come_to_rest(self) -> None:
        await self._loop.quiesce()
        closed = [each for each in self._conversations.values() if each.is_over]
        for conversation in closed:
            conversation.hold.release()
        await self._loop.quiesce()
        if any(call.is_open for each in closed for call in each.calls):
            gc.collect()
            await self._loop.quiesce()

    async def _transition(self, op: Op, tokens: Tokens) -> None:
        await super()._transition(op, tokens)
        self._closing += (outcomes := list(self._outcomes()))
        if outcomes and not self._conversations and self._counts_load:
            reply = await Connection(self._server.app, "/load", None).closed()
            self._closing.append(Load(reply.json()["server_load"]))

    @property
    def _counts_load(self) -> bool:
        return bool(self._server.arguments.enable_server_load_tracking)

    def _outcomes(self, of_all: bool = False) -> Iterator[Conversed]:
        for name, conversation in list(self._conversations.items()):
            if of_all or conversation.is_over:
                del self._conversations[name]
                if conversation.task.done() and not conversation.task.cancelled():
                    conversation.task.result()
                yield conversation.outcome(self._parsers)

    def _waiting(self) -> dict[str, Waiting]:
        own = {name: c.standing for name, c in self._conversations.items() if not c.is_over}
        return super()._waiting() | own

    def _errors(self) -> Iterator[BaseException | None]:
        crashes, self._crashes = self._crashes, []
        yield from (*crashes, *super()._errors())

    def _shut_down(self, op: ShutDown) -> Observation:
        try:
            self._run(self._stop_serving())
        except Exception as error:  # noqa: BLE001 - whatever vLLM raises is the observation
            return Observation((Called(op), self._failure(error)), None)
        return Observation((Called(op), *self._outcomes(of_all=True)), None)

    async def _stop_serving(self) -> None:
        """As the launcher does on a signal. The core takes its last steps unobserved."""
        for conversation in self._conversations.values():
            conversation.read()
            conversation.hold.release()
        await self._loop.quiesce()
        await self._ask("shut_down")
        owed = {name: list(each.calls) for name, each in self._conversations.items()}
        self._has_sent = False
        self._hand_over_outputs()
        await self._loop.quiesce()
        for name, calls in owed.items() if self._has_sent else ():
            # It may be calling a core that has ended, and a real server's exit would cut that off.
            if not any(call.is_open for call in calls):
                del self._conversations[name]
        self._core_processes[0].kill()
        self._engine.shutdown()
        await self._loop.quiesce()


def _metrics_in(page: str) -> Metrics:
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families(page):
        if family.name.startswith("vllm:") and family.type in ("counter", "gauge"):
            own = (each for each in family.samples if not each.name.endswith("_created"))
            sums[family.name] += sum(sample.value for sample in own)
    return Metrics(dict(sums))
