"""Start a whole engine in this process, and drive it."""

import asyncio
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import vllm

from conformance.export.parts import hooks
from conformance.export.parts.given import (
    ASKED,
    CHECK_USES,
    ENVIRONMENT,
    FOLLOWS_OUTPUTS,
    IS_ASYNC,
    LAST_ID,
    LOGPROBS,
    MODEL_CONFIG,
    PATIENCE,
    PAUSES,
    REDRAWS_WEIGHTS,
    SETTINGS,
    STOP_TOKEN,
    STOPS_LATE,
    V0,
)
from conformance.export.parts.watching import watch


def tokens(name: str, length: int) -> list[int]:
    return [8 + byte % 248 for byte in hashlib.shake_128(name.encode()).digest(length)]


def stop_at(position: int) -> Callable[[list[int], Any], Any]:
    def force(generated: list[int], logits: Any) -> Any:
        logits[STOP_TOKEN] += 100.0 if len(generated) + 1 >= position else -1000.0
        return logits

    return force


class Client:
    def __init__(self, folder: Path) -> None:
        os.environ.update(ENVIRONMENT)
        if MODEL_CONFIG:
            (folder / "config.json").write_text(json.dumps(MODEL_CONFIG))
            SETTINGS["model"] = str(folder)
        if "kv_transfer_config" in SETTINGS:
            transfer = vllm.config.KVTransferConfig(**SETTINGS["kv_transfer_config"])
            SETTINGS["kv_transfer_config"] = transfer
        if IS_ASYNC:
            # The scenario takes the place of the background loop, and gets each step's outputs.
            args = vllm.AsyncEngineArgs(**SETTINGS)
            self.front = vllm.AsyncLLMEngine.from_engine_args(args, start_engine_loop=False)
            self.engine, self.loop = self.front.engine, asyncio.new_event_loop()
            self.engine.process_request_outputs_callback = None
        else:
            self.engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**SETTINGS))
        if V0:
            self.config, self.scheduler = self.engine, self.engine.scheduler[0]
            worker = self.engine.model_executor.driver_worker
            runner = getattr(worker, "worker", worker).model_runner
            self.runner = getattr(runner, "_base_model_runner", runner)  # multi-step wraps it
        else:
            core = self.engine.engine_core.engine_core
            self.config, self.scheduler = core.vllm_config, core.scheduler
            self.runner = core.model_executor.driver_worker.worker.model_runner
        if REDRAWS_WEIGHTS and SETTINGS["load_format"] == "dummy":
            # Those weights are so small that all prompts look alike.
            hooks.redraw_weights(self.runner.model if V0 else self.runner.get_model())
        self.calls: dict[str, Any] = {}  # the latest use of each request ID
        self.quiet_steps = 0
        if PAUSES:
            self.is_paused = False
        if "history" in CHECK_USES:
            self.history: list[Any] = []  # every use
        if "admitted" in CHECK_USES or "after_abort" in CHECK_USES:
            self.admitted: list[Any] = []  # the scheduler's own request objects
            watch(self.scheduler, "add_seq_group" if V0 else "add_request", self.admit)
        if "on_batch" in CHECK_USES:
            watch(self.runner, "execute_model", lambda batch: hooks.on_batch(self, batch))

    def admit(self, request: Any) -> None:
        if "resumable" in ASKED and request.request_id in self.scheduler.requests:
            return  # more input for a session
        self.admitted.append(request)

    def sharing(self, other: str, length: int, prompt: list[int]) -> list[int]:
        """The prompt, made to start with `length` tokens of another's prompt and output."""
        call = self.calls.get(other)
        shared = (call.prompt + call.tokens)[:length] if call else []
        return shared + tokens(other, length)[len(shared) :] + prompt[length:]

    def add(self, name: str, prompt: list[int], max_tokens: int, **asked: Any) -> None:
        call = SimpleNamespace(name=name, prompt=prompt, asked=asked, tokens=[], open=True)
        call.options = {"max_tokens": max_tokens, "temperature": 0.0}
        call.options.update(ignore_eos=True, detokenize=False)
        if LOGPROBS:
            call.options.update(logprobs=2)
        if "n" in ASKED and "n" in asked:
            call.options.update(n=asked["n"], temperature=1.0, seed=0, logprobs=None)
        if "stop_after" in ASKED and (place := asked.get("stop_after")):
            if not STOPS_LATE:
                every_token = range(self.config.model_config.get_vocab_size())
                call.options.update(stop_token_ids=list(every_token))
            elif V0:
                call.options.update(stop_token_ids=[STOP_TOKEN], logits_processors=[stop_at(place)])
            else:
                call.options.update(stop_token_ids=[STOP_TOKEN], min_tokens=place - 1)
                call.options.update(logit_bias={STOP_TOKEN: 100.0})
        self.calls[name] = call
        if "history" in CHECK_USES:
            self.history.append(call)
        if "resumable" in ASKED and asked.get("resumable"):
            call.session, call.inputs, call.answers = None, 0, 0
            return self.send_input(call, prompt, call.options)
        inputs: dict[str, Any] = {"prompt_token_ids": list(prompt)}
        if not V0:
            inputs["type"] = "token"
        if "salt" in ASKED and "salt" in asked:
            inputs["cache_salt"] = str(asked["salt"])
        if "after_abort" in CHECK_USES:
            earlier = len(self.admitted)
        request = (name, inputs, vllm.SamplingParams(**call.options))
        if IS_ASYNC:
            routing = {"priority": asked["priority"]} if "priority" in asked else {}
            self.loop.run_until_complete(self.engine.add_request_async(*request, **routing))
        elif "priority" in ASKED:
            self.engine.add_request(*request, priority=asked.get("priority", 0))
        else:
            self.engine.add_request(*request)
        if "after_abort" in CHECK_USES:
            call.requests = self.admitted[earlier:]

    def send_input(self, call: Any, prompt: list[int], options: dict[str, Any]) -> None:
        """LLMEngine has no call for streamed input, so make the ones that AsyncLLM makes."""
        inputs: dict[str, Any] = {"type": "token", "prompt_token_ids": list(prompt)}
        if "salt" in ASKED and "salt" in call.asked:
            inputs["cache_salt"] = str(call.asked["salt"])
        request = self.engine.input_processor.process_inputs(
            call.session or call.name,
            inputs,
            vllm.SamplingParams(**options),
            supported_tasks=self.engine.get_supported_tasks(),
            priority=call.asked.get("priority", 0),
            resumable=True,
        )
        if not call.session:
            self.engine.input_processor.assign_request_id(request)
        call.session, request.external_req_id = request.request_id, call.name
        self.engine.output_processor.add_request(request, None)
        request.prompt_token_ids = list(prompt)  # in a server, the core has a copy of its own
        self.engine.engine_core.add_request(request)
        call.inputs += 1

    def more_input(self, name: str, length: int, max_tokens: int | None = None) -> None:
        if (call := self.calls.get(name)) and call.open:
            options = dict(call.options)
            if max_tokens:
                options.update(max_tokens=max_tokens, min_tokens=0)
                options.update(stop_token_ids=[], logit_bias=None)
            self.send_input(call, tokens(f"{name}+{call.inputs}", length), options)

    def awaits_input(self, call: Any) -> bool:
        return bool(call.open and call.asked.get("resumable") and call.answers >= call.inputs)

    def abort(self, name: str) -> None:
        self.engine.abort_request(name if V0 else [name])
        if (call := self.calls.get(name)) and call.open:
            call.open = False
            if "after_abort" in CHECK_USES:
                hooks.after_abort(call)
        if "after_change" in CHECK_USES:
            hooks.after_change(self)

    def pause(self, on: bool) -> None:
        self.is_paused, core = on, self.engine.engine_core.engine_core
        if on:
            core.pause_scheduler(mode="keep", clear_cache=False)
        else:
            core.resume_scheduler()

    def follow(self, output: Any) -> None:
        if "on_any_output" in CHECK_USES:
            hooks.on_any_output(self, output)
        call = self.calls[output.request_id]
        for child in output.outputs:
            if "on_output" in CHECK_USES:
                hooks.on_output(self, call, child)
            if child.finish_reason or len(child.token_ids) > len(call.tokens):
                self.quiet_steps = 0
            call.tokens = call.tokens if child.index else list(child.token_ids)
            if "resumable" in ASKED and call.asked.get("resumable") and child.finish_reason:
                call.answers += 1
        call.open = call.open and not output.finished

    def step_async(self) -> Any:
        return self.loop.run_until_complete(self.engine.step_async(0))

    def step(self, times: int = 1) -> None:
        for _ in range(times):
            self.quiet_steps += 1
            if FOLLOWS_OUTPUTS:
                for output in self.step_async() if IS_ASYNC else self.engine.step():
                    self.follow(output)
            else:
                self.engine.step()
            if "after_change" in CHECK_USES:
                hooks.after_change(self)

    def finish(self, name: str) -> None:
        """Step until this request has ended, or can get no further."""
        self.quiet_steps, call = 0, self.calls.get(name)
        while call and call.open and self.engine.has_unfinished_requests():
            if self.quiet_steps > PATIENCE:
                return
            if PAUSES and self.is_paused:
                return
            if "resumable" in ASKED and self.awaits_input(call):
                return
            self.step()

    def settle(self) -> None:
        self.quiet_steps = 0
        if PAUSES and self.is_paused:
            self.pause(False)
        while self.engine.has_unfinished_requests():
            if self.quiet_steps > PATIENCE:
                if "on_stall" in CHECK_USES:
                    hooks.on_stall(self)
                else:
                    raise RuntimeError("the engine stopped making progress")
            if "resumable" in ASKED and (idle := [*filter(self.awaits_input, self.calls.values())]):
                self.abort(idle[0].name)
                continue
            self.step()

    def wind_up(self) -> None:
        self.settle()
        # The worker hears of earlier endings only when it has something to run.
        self.add(LAST_ID, tokens(LAST_ID, 1), max_tokens=1)
        self.settle()
