"""Drive V1's `LLMEngine`, with its core and its one worker in this process."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from vllm import EngineArgs, ModelRegistry, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import input_processor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor

from conformance.backends import models
from conformance.backends.weights import redraw_weights
from conformance.engines import settings
from conformance.engines.adapter import Adapter, sampling_arguments
from conformance.engines.probing import first_of, recipes_of
from conformance.engines.v1.probes import SchedulerProbe, watch_runner
from conformance.engines.v1.profile import profile_of
from conformance.engines.v1.snapshot import snapshot
from conformance.observation import Build, Setup, Snapshot, Tokens
from conformance.trace.model import PRESETS
from conformance.trace.ops import (
    STOP_TOKEN,
    Abort,
    Add,
    Append,
    Op,
    Pause,
    ResetPrefixCache,
    Resume,
    Step,
)

_AVAILABLE = settings.names_of(EngineArgs)


def describe(version: str, backend: str) -> Build:
    return Build(
        version=version,
        backend=backend,
        fronts=("sync",),
        presets=models.presets_among(ModelRegistry.get_supported_archs()),
        settings=_AVAILABLE,
        # Only the sim worker can draft tokens for any model.
        tunable=_AVAILABLE if backend == "sim" else _AVAILABLE - {"speculative_config"},
        slow_batches=backend == "cpu",
    )


def start(setup: Setup, base: dict[str, object], backend: str) -> Adapter:
    return V1Adapter(setup, base, computes=backend != "sim")


class V1Adapter(Adapter):
    def __init__(self, setup: Setup, base: dict[str, object], computes: bool) -> None:
        super().__init__()
        given = {name: value for name, value in setup.settings.items() if name in _AVAILABLE}
        with recipes_of(Scheduler, OutputProcessor) as self._recipes:
            self._engine = LLMEngine.from_engine_args(EngineArgs(**{**base, **given}))
        self._core = self._engine.engine_core.engine_core
        self._runner = self._core.model_executor.driver_worker.worker.model_runner
        if computes and setup.model in PRESETS:
            redraw_weights(self._runner.get_model())
        self.profile = profile_of(self._engine, setup.settings, _AVAILABLE, computes)
        watch_runner(self._runner, self.events.append)
        self._sessions: dict[str, tuple[str, Add]] = {}

    def reset(self) -> Snapshot:
        core, rows = self._core, self._runner.req_states
        while core.batch_queue:
            core.batch_queue.pop()[0].result()
        core.scheduler.shutdown()
        core.scheduler = self._recipes[Scheduler]()
        self._engine.output_processor = self._recipes[OutputProcessor]()
        for name in list(rows.req_id_to_index):
            self._runner._remove_request(name)
        # Rows and memory as a new engine has them, so that a replay meets what the search met.
        rows.free_indices.sort()
        # An extensible cache's tensors span addresses that have no memory behind them.
        if not core.vllm_config.cache_config.enable_extensible_kv_cache:
            with torch.inference_mode():
                for cache in self._runner.kv_caches:
                    cache.zero_()
        suffixes = (f"{number:08x}" for number in itertools.count())
        setattr(input_processor, first_of(input_processor, "random_uuid"), suffixes.__next__)
        self._sessions.clear()
        self._probe = SchedulerProbe(core.scheduler, self.events.append)
        return self._snapshot()

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _call(self, op: Op, tokens: Tokens) -> None:
        match op:
            case Step():
                self._note_outputs(self._engine.step())
            case Add(resumable=True):
                self._send_input(op, tokens, name=None)
            case Add():
                prompt = {"type": "token", "prompt_token_ids": list(tokens)}
                self._engine.add_request(op.id, prompt, self._params(op), priority=op.priority)
            case Append():
                name, add = self._sessions[op.id]
                self._send_input(add, tokens, name)
            case Abort():
                self._engine.abort_request([op.id])
            case ResetPrefixCache():
                self._engine.reset_prefix_cache(reset_running_requests=op.force)
            case Pause():
                self._core.pause_scheduler(mode="keep", clear_cache=False)
            case Resume():
                self._core.resume_scheduler()
        self._probe.note_endings()

    def _params(self, add: Add) -> Any:
        vocabulary = self._engine.model_config.get_vocab_size()
        return SamplingParams(**sampling_arguments(add, self.profile, vocabulary, _stop_at))

    def _send_input(self, add: Add, tokens: Tokens, name: str | None) -> None:
        """`LLMEngine` has no call for streamed input, so make the three that `AsyncLLM` makes."""
        engine = self._engine
        request = engine.input_processor.process_inputs(
            name or add.id,
            {"type": "token", "prompt_token_ids": list(tokens)},
            self._params(add),
            supported_tasks=engine.get_supported_tasks(),
            priority=add.priority,
            resumable=True,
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
        return snapshot(self._core.scheduler, self._runner)

    def _roots(self) -> Iterable[object]:
        return (self._engine, self._runner)


def _stop_at(position: int) -> dict[str, Any]:
    """min_tokens bars the stop token until its position, and then the bias forces it."""
    return {"min_tokens": position - 1, "logit_bias": {STOP_TOKEN: 100.0}}
