"""Drive V1's `AsyncLLM` and its core process, as `vllm serve` runs them.

The event loop runs only inside a transition, and until nothing in it is ready. The core's outputs
reach the front end's queue when the trace lets them.
"""

import asyncio
import inspect
import pickle
from collections.abc import Awaitable, Collection, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from conformance.drive.adapter import unhandled
from conformance.drive.setup import Setup
from conformance.drive.v1 import awaits, crash_file, front, images
from conformance.drive.v1.awaits import LoopWithNoThreads
from conformance.drive.v1.core_control import CALL, CoreControl, run_core
from conformance.drive.v1.either_front import V1Adapter
from conformance.drive.v1.step_control import StepControl
from conformance.drive.v1.streams import Given, LateSession, Stream
from conformance.observation.calls import ABORT_ALL, KEEP, SEND, AddRequest, Serve
from conformance.observation.clients import Clients, Waiting
from conformance.observation.events import Called, Event, Failed, Output
from conformance.observation.snapshot import Census, Snapshot, joined
from conformance.observation.tokens import Tokens
from conformance.probes import census, failures, request_tables
from conformance.probes.hooks import recipes_of, watch
from conformance.probes.names import whichever
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    CallMethod,
    Compile,
    EndInput,
    FailCopy,
    ForEveryRank,
    LoadAdapter,
    Op,
    Pause,
    Read,
    Release,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
    Step,
    Transfer,
    facts_of,
)
from conformance.trace.surface import CALLS


def _lets_outputs_arrive(op: Op) -> bool:
    if isinstance(op, Step):
        return not op.hold
    if isinstance(op, Pause):
        return op.mode == ABORT_ALL
    return isinstance(op, Abort) and op.mid_step


class AsyncAdapter(V1Adapter):
    _seen: Snapshot
    _control: type[CoreControl] = StepControl

    def __init__(self, setup: Setup, base: dict[str, object], options: WorkerOptions) -> None:
        super().__init__(setup, options)
        self._loop = LoopWithNoThreads()
        self._streams: dict[str, Stream] = {}
        self._background: list[asyncio.Future[Any]] = []
        self._in_transit: list[Any] = []
        self._pausing: asyncio.Future[Any] | None = None
        self._has_sent = self._has_added = self._is_asleep = self._rejects_adds = False
        self._is_slow: Op | None = None  # the operation whose sends wait a turn
        self._unsent: dict[str, Tokens] = {}  # held prompts, of which the ledger has yet to hear
        self._last_waiting: dict[str, Waiting] = {}
        under_control = staticmethod(partial(run_core, self._control))
        with (
            recipes_of(*self._made_anew) as self._recipes,
            # Only while the cores start, so that a later fix still finds vLLM's function there.
            patch.object(EngineCoreProc, "run_engine_core", under_control),
        ):
            arguments = AsyncEngineArgs(**front.engine_arguments(setup, base))
            self._engine = AsyncLLM.from_vllm_config(
                arguments.create_engine_config(), disable_log_stats=arguments.disable_log_stats
            )
        self._watch_link(self._engine.engine_core)
        takes_bias = front.takes_logit_bias(self._engine)
        for_profile = (setup, options.computes, takes_bias)
        self.profile = self._run(self._ask("attach", options, *for_profile))
        # It asks the core the first time, which must not fall inside a transition.
        self._tasks = self._run(self._engine.get_supported_tasks())

    def reset(self) -> Snapshot:
        try:
            self._run(self._reset())
        except Exception:
            # The core knows whether it was a probe that failed.
            crash_file.take()
            raise
        return self._seen

    def close(self) -> None:
        self._engine.shutdown()

    def tables_holding(self, names: Collection[str]) -> request_tables.Tables:
        in_core = self._run(self._ask("tables_holding", names))
        return request_tables.joined(
            (request_tables.tables_holding(self._fronts(), names), in_core)
        )

    def census(self) -> Census:
        return joined((self._run(self._census_of_cores()), census.census_of(self._fronts())))

    async def _census_of_cores(self) -> Census:
        found: Census = await self._ask("census")
        return found

    def _fronts(self) -> Sequence[object]:
        return (self._engine,)

    def _watch_link(self, client: Any) -> None:
        self._client, self._dead = client, self._loop.create_future()
        self._core_processes = client.resources.engine_manager.processes
        self._hand_over = client.outputs_queue.put_nowait

        def arriving(outputs: object) -> None:
            if not isinstance(outputs, Exception):
                self._in_transit.append(outputs)
            elif not self._dead.done():
                self._dead.set_result(outputs)

        client.outputs_queue.put_nowait = arriving
        for method in ("_send_input", "collective_rpc_async"):
            watch(client, method, before=lambda: setattr(self, "_has_sent", True))
        add, abort = client.add_request_async, client.abort_requests_async

        async def adding(request: Any, *args: Any, **kwargs: Any) -> None:
            await awaits.before_send()
            self._has_added = True
            self._before_send(request)
            await add(request, *args, **kwargs)
            # As when the core's socket is full: the request is on its way, and its sender waits.
            if type(self._is_slow) is Add:
                await asyncio.sleep(0)

        async def aborting(*args: Any, **kwargs: Any) -> None:
            if type(self._is_slow) is Abort:
                await asyncio.sleep(0)
            await abort(*args, **kwargs)

        client.add_request_async, client.abort_requests_async = adding, aborting

    def _before_send(self, request: Any) -> None:
        if (stream := self._streams.get(request.external_req_id)) and stream.add.grammar:
            self._compiling.setdefault(stream.add.id, []).append(request.request_id)

    async def _reset(self) -> None:
        for stream in self._streams.values():
            stream.hang_up()
        for task in filter(None, (*self._background, self._engine.output_handler)):
            task.cancel()
        await self._loop.quiesce()
        await self._reset_cores()
        self._streams, self._background, self._unsent, self._last_waiting = {}, [], {}, {}
        self._pausing, self._is_asleep, self._rejects_adds = None, False, False
        self._in_transit.clear()
        self._engine.output_handler = None
        self._renew_front()
        for number in self._adapters.forget():
            await self._from_every_core(self._engine.remove_lora(number))
        if self._renders:
            await self._from_every_core(self._engine.reset_mm_cache())
            self._engine.renderer.stat_mm_cache()

    async def _reset_cores(self) -> None:
        _, self._seen = await self._ask("reset")

    async def _from_every_core(self, call: Awaitable[Any]) -> Any:
        return await self._while_alive(call)

    def _called(self, op: Op, tokens: Tokens) -> Called:
        """The ledger hears of a held request as it is sent, or as its client hangs up."""
        if isinstance(op, Release | Abort) and op.id in self._unsent:
            stream, hangs_up = self._streams[op.id], isinstance(op, Abort)
            if isinstance(op, Release) or (op.hang_up and not op.mid_step):
                facts = facts_of(stream.add)._replace(hangs_up=hangs_up, reads=stream.reads)
                return Called(AddRequest(facts), self._unsent.pop(op.id))
        return super()._called(op, tokens)

    def _call(self, op: Op, tokens: Tokens) -> None:
        self._run(self._transition(op, tokens))

    async def _transition(self, op: Op, tokens: Tokens) -> None:
        observed, self._has_added = None, False
        self._is_slow = op if isinstance(op, Add | Abort) and op.slow_send else None
        if isinstance(op, Step):
            observed = await self._ask("step", False)
        else:
            if isinstance(op, Abort) and op.mid_step:
                await self._ask("step", True)
            await self._act(op, tokens)
            await self._come_to_rest()
            if isinstance(op, Add | Release) and not self._has_sent:
                self._note_unsent(op, tokens)
        self._take(observed or await self._ask("observe"))
        if self._pausing and not self._pausing.done():
            # The core ends a pause between two steps.
            self._take(await self._ask("observe"))
        if _lets_outputs_arrive(op) or (self._rejects_adds and self._has_added):
            self._hand_over_outputs()
        self._has_sent = False
        await self._come_to_rest()
        # The front end may answer an output with an abort, and a server with another request.
        while self._has_sent:
            self._has_sent = False
            self._take(await self._ask("observe"))
            if self._rejects_adds and self._has_added:
                self._hand_over_outputs()
            await self._come_to_rest()
        late = [each for each in self._streams.values() if isinstance(each, LateSession)]
        self.events += filter(None, (each.received for each in late))
        self._raise_what_clients_got()
        self._note_waiting()

    def _note_unsent(self, op: Add | Release, tokens: Tokens) -> None:
        if op.id in self._streams and self._streams[op.id].hold.is_waiting:
            self._unsent[op.id], self.events[0] = tokens, Called(Serve())
        # If the front end has refused it, what the core does meanwhile is no part of that.
        self._raise_what_clients_got()

    async def _come_to_rest(self) -> None:
        await self._loop.quiesce()

    def _hand_over_outputs(self) -> None:
        while self._in_transit:
            self._hand_over(self._in_transit.pop(0))

    def _waiting(self) -> dict[str, Waiting]:
        return {
            name: Waiting((name,) * (name not in self._unsent), not each.reads, each.hold.at)
            for name, each in self._streams.items()
            if each.hold.is_waiting
        }

    def _note_waiting(self) -> None:
        if (waiting := self._waiting()) != self._last_waiting:
            self._last_waiting = waiting
            self.events.append(Clients(waiting))

    async def _act(self, op: Op, tokens: Tokens) -> None:
        match op:
            case Add():
                params = front.params_for(op, self.profile, self._engine)
                given = Given(self._prompt_for(tokens, op), params, self._adapters.routing_of(op))
                self._compiling.pop(op.id, None)
                if earlier := self._streams.get(op.id):
                    # Left to the garbage collector, it would abort its ID in some later example.
                    self._background.append(earlier.task)
                kind = LateSession if op.resumable and not op.reads else Stream
                self._streams[op.id] = kind(self._engine, op, tokens, given, self._note_output)
                if op.hang_up_after is not None:
                    for _ in range(op.hang_up_after):
                        await asyncio.sleep(0)
                    self._streams[op.id].hang_up()
            case Append():
                stream = self._streams[op.id]
                asked = stream.add.continued_by(op)
                stream.append(tokens, front.params_for(asked, self.profile, self._engine))
            case EndInput():
                self._streams[op.id].end_input()
            case Compile():
                await self._ask("compile", self._compiling.pop(op.id), op.fails)
            case Transfer():
                await self._ask("end_transfer", op)
            case FailCopy():
                await self._ask("fail_copy", op)
            case Read():
                if op.id in self._streams:
                    self._streams[op.id].read()
            case Release():
                self._streams[op.id].hold.release()
            case Abort(hang_up=True):
                if op.id in self._streams:
                    self._streams[op.id].hang_up()
            case Abort():
                await self._engine.abort(op.id)
            case Pause():
                # It is answered once the steps in flight are done, which later operations take.
                self._background.append(pausing := asyncio.ensure_future(self._operate(op)))
                self._pausing = pausing
                self._note_operated(op, None)
            case _ if isinstance(op, ForEveryRank):
                self._note_operated(op, await self._operate(op))
            case _:
                raise unhandled(op)

    def _note_operated(self, op: ForEveryRank, answer: Any) -> None:
        match op:
            case ResetPrefixCache():
                self._note_answer("reset_prefix_cache", answer)
            case CallMethod():
                self._note_answer(op.method, answer)
                self._is_asleep |= bool(CALLS[op.method].discards)
            case Pause():
                self._is_asleep |= op.sleep
                self._rejects_adds = op.mode != KEEP if op.generation else self._rejects_adds
            case Resume() if op.only:
                self._note_answer("wake_up", answer)
            case Resume():
                self._is_asleep = self._rejects_adds = False

    def _prompt_for(self, tokens: Tokens, add: Add) -> dict[str, object]:
        """`AsyncLLM` renders a prompt itself, in a thread, unless it is given one that has been."""
        can_render = not add.embeds and (self._renders or not add.images)
        can_render &= not self._engine.model_config.is_encoder_decoder
        if add.held_at and add.held_at != SEND and can_render:
            return images.unrendered(tokens, add)
        return self._prompt_of(tokens, add)

    async def _operate(self, op: ForEveryRank) -> Any:
        engine = self._engine
        match op:
            case ResetPrefixCache():
                answer = engine.reset_prefix_cache(op.force, op.offloaded)
            case LoadAdapter():
                answer = engine.add_lora(self._adapters.load(op))
            case RemoveAdapter():
                answer = engine.remove_lora(op.adapter)
            case CallMethod():
                answer = self._call_method(op)
            case Pause():
                return await self._pause(op)
            case Resume() if op.only or self._is_asleep:
                answer = engine.wake_up([op.only] if op.only else None)
            case _:
                answer = engine.resume_generation()
        return await self._while_alive(answer) if inspect.isawaitable(answer) else answer

    def _pause(self, op: Pause) -> Any:
        if op.sleep:
            return self._engine.sleep(level=op.level, mode=op.mode)
        if op.generation:
            return self._engine.pause_generation(mode=op.mode, clear_cache=op.clear_cache)
        self._before_core_pauses(op)
        # The scheduler's own pause queues new requests in every mode, as a sleep does.
        pause = "pause_scheduler_async"
        if op.mode == KEEP:
            pause = whichever("AsyncMPClient", "pause_generation_async", pause)
        return getattr(self._client, pause)(mode=op.mode, clear_cache=op.clear_cache)

    def _note_output(self, output: Any) -> None:
        self._note_outputs((output,))

    def _take(self, observed: tuple[list[Event], Snapshot]) -> None:
        events, self._seen = observed
        self._note_core(events, self._seen)

    def _note_core(self, events: Sequence[Event], snapshot: Snapshot | None) -> None:
        self.events += events

    def _errors(self) -> Iterator[BaseException | None]:
        ended = [name for name, stream in self._streams.items() if stream.task.done()]
        failed = (name for name in ended if self._streams[name].has_failed)
        self.events += (Output(name, 0, (), "error", True) for name in failed)
        tasks = [self._streams.pop(name).task for name in ended]
        for name in self._unsent.keys() & ended:
            del self._unsent[name]
        yield from (
            t.exception() for t in (*tasks, *self._background) if t.done() and not t.cancelled()
        )

    def _raise_what_clients_got(self) -> None:
        for error in filter(None, list(self._errors())):
            self._note_waiting()
            raise (error.__cause__ or error) if isinstance(error, EngineGenerateError) else error

    def _snapshot(self) -> Snapshot:
        return self._seen

    def whole_snapshot(self) -> Snapshot:
        self._take(self._run(self._ask("observe", True)))
        return self._seen

    def _failure(self, error: Exception) -> Failed:
        if failure := self._cores_failure():
            return failure
        if self._dead.done() or isinstance(error, EngineDeadError):
            for process in self._core_processes:
                process.join(10)
                if process.exitcode:
                    return failures.exited(process.exitcode, "the core")
        return super()._failure(error)

    def _cores_failure(self) -> Failed | None:
        if not (word := crash_file.take()):
            return None
        *events, failure = word
        self._note_core(events, None)
        assert isinstance(failure, Failed)
        return failure

    def _run(self, work: Awaitable[Any]) -> Any:
        return self._loop.run_until_complete(work)

    async def _ask(self, method: str, *arguments: object) -> Any:
        call = self._client.call_utility_async(CALL, pickle.dumps((method, arguments)))
        return pickle.loads(await self._while_alive(call))

    async def _while_alive(self, call: Awaitable[Any]) -> Any:
        answer = asyncio.ensure_future(call)
        await asyncio.wait((answer, self._dead), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise self._dead.result()
        return answer.result()
