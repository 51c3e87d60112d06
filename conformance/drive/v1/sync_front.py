"""Drive V1's `LLMEngine`, with its core in this process."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from vllm import EngineArgs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.llm_engine import LLMEngine

from conformance.drive.adapter import unhandled
from conformance.drive.recipe import Recipe
from conformance.drive.setup import Setup
from conformance.drive.v1 import front
from conformance.drive.v1.either_front import V1Adapter
from conformance.drive.v1.emptying import Emptier
from conformance.drive.v1.front_state import usual_adapter
from conformance.drive.v1.profile import driven_profile
from conformance.drive.v1.recipe import recipe_of
from conformance.observation.events import Admitted, Failed
from conformance.observation.snapshot import Census, Snapshot
from conformance.observation.tokens import Tokens
from conformance.probes import request_tables
from conformance.probes.hooks import recipes_of
from conformance.probes.v1.core import CoreProbe
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    CallMethod,
    Compile,
    EndInput,
    FailCopy,
    LoadAdapter,
    Op,
    Pause,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
    Step,
    Transfer,
)


class SyncAdapter(V1Adapter):
    def __init__(self, setup: Setup, base: dict[str, object], options: WorkerOptions) -> None:
        super().__init__(setup, options)
        with recipes_of(Scheduler, *self._made_anew) as self._recipes:
            arguments = EngineArgs(**front.engine_arguments(setup, base))
            self._engine = LLMEngine.from_engine_args(arguments)
        self._core = self._engine.engine_core.engine_core
        self._probe = CoreProbe(self._core, options, self.events)
        self._emptier = Emptier(self._core, self._recipes[Scheduler], self._probe)
        takes_bias = front.takes_logit_bias(self._engine)
        self.profile = driven_profile(self._core, setup, options.computes, takes_bias)
        self._sessions: dict[str, tuple[str, Add]] = {}
        self._settings = setup.settings

    def reset(self) -> Snapshot:
        self._emptier.empty()
        self._renew_front()
        for number in self._adapters.forget():
            # The front end forgets only an adapter that a worker still has.
            self._engine.add_lora(usual_adapter(number))
            self._engine.remove_lora(number)
        if self._renders:
            self._engine.reset_mm_cache()
            self._engine.renderer.stat_mm_cache()
        self._sessions.clear()
        return self._snapshot()

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def recipe(self) -> Recipe:
        return recipe_of(self._core, self._settings)

    def tables_holding(self, names: Collection[str]) -> request_tables.Tables:
        return self._probe.tables_holding(names, self._engine)

    def census(self) -> Census:
        return self._probe.census(self._engine)

    def _call(self, op: Op, tokens: Tokens) -> None:
        match op:
            case Step():
                self._note_outputs(self._engine.step())
            case Add(resumable=True):
                self._send_input(op, tokens, name=None)
            case Add():
                params = self._params_for(op)
                prompt = self._prompt_of(tokens, op)
                self._engine.add_request(op.id, prompt, params, **self._adapters.routing_of(op))
                if op.grammar:
                    self._compiling[op.id] = [e.name for e in self.events if type(e) is Admitted]
            case Append():
                name, add = self._sessions[op.id]
                self._send_input(add.continued_by(op), tokens, name)
            case EndInput():
                # As `AsyncLLM` says it: a request of one dummy token, which is not resumable.
                name, add = self._sessions[op.id]
                self._send_input(replace(add, resumable=False), (0,), name)
            case Compile():
                self._emptier.compiler.compile(self._compiling.pop(op.id), op.fails)
            case Transfer():
                self._core.scheduler.connector.end(op)
            case FailCopy():
                self._emptier.fail_copy(op)
            case LoadAdapter():
                self._engine.add_lora(self._adapters.load(op))
            case RemoveAdapter():
                self._engine.remove_lora(op.adapter)
            case Abort():
                self._engine.abort_request([op.id])
            case ResetPrefixCache():
                answer = self._engine.reset_prefix_cache(op.force, op.offloaded)
                self._note_answer("reset_prefix_cache", answer)
            case CallMethod():
                self._note_answer(op.method, self._call_method(op))
            case Pause(sleep=True):
                self._engine.sleep(level=op.level, mode=op.mode)
            case Pause():
                self._before_core_pauses(op)
                self._core.pause_scheduler(mode=op.mode, clear_cache=op.clear_cache)
            case Resume() if op.only:
                self._note_answer("wake_up", self._engine.wake_up([op.only]))
            case Resume() if self._core.model_executor.is_sleeping:
                self._engine.wake_up()
            case Resume():
                self._core.resume_scheduler()
            case _:
                raise unhandled(op)
        self._probe.scheduler.note_endings()

    def _params_for(self, add: Add) -> Any:
        return front.params_for(add, self.profile, self._engine)

    def _send_input(self, add: Add, tokens: Tokens, name: str | None) -> None:
        """`LLMEngine` has no call for streamed input, so make the three that `AsyncLLM` makes."""
        engine = self._engine
        request = engine.input_processor.process_inputs(
            name or add.id,
            front.prompt_of(tokens, add, engine),
            self._params_for(add),
            supported_tasks=engine.get_supported_tasks(),
            resumable=add.resumable,
            **self._adapters.routing_of(add),
        )
        if name is None:
            engine.input_processor.assign_request_id(request)
            self._sessions[add.id] = (request.request_id, add)
        request.external_req_id = add.id
        engine.output_processor.add_request(request, None)
        # In a server the core gets a copy. Both sides extend this list, so they must not share it.
        request.prompt_token_ids = list(tokens)
        engine.engine_core.add_request(request)

    def _snapshot(self) -> Snapshot:
        return self._probe.snapshot()

    def whole_snapshot(self) -> Snapshot:
        return self._probe.snapshot(whole=True)

    def _failure(self, error: Exception) -> Failed:
        return self._probe.workers.failure() or super()._failure(error)
