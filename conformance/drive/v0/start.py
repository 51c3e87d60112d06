"""Drive V0's `LLMEngine`, or the async engine's inner one, a step at a time.

`AsyncLLMEngine` queues adds and aborts, and its loop hands them to the inner engine before each
step. The trace takes the place of that loop, so its queues and streams are not exercised.
"""

import asyncio
from collections.abc import Collection
from typing import Any

from vllm import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LLMEngine, SamplingParams
from vllm.core.scheduler import Scheduler
from vllm.model_executor.models import ModelRegistry

from conformance.backends import models
from conformance.backends.weights import redraw_weights
from conformance.drive import settings
from conformance.drive.adapter import Adapter, sampling_arguments, unhandled
from conformance.drive.setup import Build, Setup
from conformance.drive.v0.profile import PENDING_TABLE, profile_of
from conformance.errors import EngineError
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import STOP_TOKEN, Tokens
from conformance.probes import request_tables
from conformance.probes.hooks import recipes_of
from conformance.probes.v0.scheduler import SchedulerProbe, WorkerProbe
from conformance.probes.v0.slots import MambaSlots
from conformance.trace.model import ENGINE_FRONTS, PRESETS
from conformance.trace.ops import Abort, Add, Op, Step

# The last releases with V0 accept these, and only V1 reads them.
_V1_ONLY = {"async_scheduling"}
_AVAILABLE = settings.names_of(EngineArgs) - _V1_ONLY
# On V0 only models with Mamba slots are observed. Its last releases list Nemotron-H too, but can
# read that config only through remote code.
_ARCHITECTURES = {"JambaForCausalLM", "MambaForCausalLM", "Mamba2ForCausalLM"}
# V0 has no prefix caching for Mamba models, and another worker for speculation.
_NOT_DRAWN = {"enable_prefix_caching", "speculative_config", "long_prefill_token_threshold"}


def describe(version: str, backend: str) -> Build:
    architectures = _ARCHITECTURES.intersection(ModelRegistry.get_supported_archs())
    return Build(
        version=version,
        backend=backend,
        fronts=ENGINE_FRONTS,
        presets=models.presets_among(architectures),
        settings=_AVAILABLE,
        tunable=_AVAILABLE - _NOT_DRAWN,
        slow_batches=False,
    )


def start(
    setup: Setup, base: dict[str, object], backend: str, probe: str | None, is_shown: bool
) -> Adapter:
    if probe:
        raise EngineError("a plugin's worker probe needs vLLM's V1 engine")
    return V0Adapter(setup, base)


class V0Adapter(Adapter):
    def __init__(self, setup: Setup, base: dict[str, object]) -> None:
        super().__init__()
        given = {**base, **{k: v for k, v in setup.settings.items() if k in _AVAILABLE}}
        self._loop = asyncio.new_event_loop() if setup.front == "async" else None
        with recipes_of(Scheduler) as self._recipes:
            if self._loop:
                outer = AsyncLLMEngine.from_engine_args(
                    AsyncEngineArgs(**given), start_engine_loop=False
                )
                self._engine = outer.engine
                # Have step_async return its outputs, and not put them in the clients' streams.
                self._engine.process_request_outputs_callback = None
                self._outer = outer
            else:
                self._engine = LLMEngine.from_engine_args(EngineArgs(**given))
        worker = self._engine.model_executor.driver_worker
        worker = worker.worker if hasattr(worker, "worker") else worker
        runner = worker.model_runner
        runner = runner._base_model_runner if hasattr(runner, "_base_model_runner") else runner
        if setup.model in PRESETS:
            redraw_weights(runner.model)
        self._slots = MambaSlots(runner.model)
        WorkerProbe(worker, runner, self.events.append)
        self._probe = SchedulerProbe(self._engine.scheduler[0], self.events.append)
        blocks = sum(pool.capacity for pool in self._probe.block_pools())
        self.profile = profile_of(
            self._engine, self._slots.capacity, blocks, setup.settings, _AVAILABLE
        )

    def reset(self) -> Snapshot:
        engine = self._engine
        # The output processor shares this list.
        engine.scheduler[0] = self._recipes[Scheduler]()
        if hasattr(engine, "scheduler_contexts"):
            engine.cached_scheduler_outputs[0] = type(engine.cached_scheduler_outputs[0])()
            engine.scheduler_contexts[0].output_queue.clear()
        if hasattr(engine, "seq_id_to_seq_group"):
            engine.seq_id_to_seq_group.clear()
        self._slots.reset()
        self._probe = SchedulerProbe(engine.scheduler[0], self.events.append)
        return self._snapshot()

    def close(self) -> None:
        if self._loop:
            self._loop.run_until_complete(self._loop.shutdown_default_executor())
            self._loop.close()

    def _call(self, op: Op, tokens: Tokens) -> None:
        engine, loop = self._engine, self._loop
        match op:
            case Step():
                self._note_outputs(
                    loop.run_until_complete(engine.step_async(0)) if loop else engine.step()
                )
            case Add():
                request = (op.id, {"prompt_token_ids": list(tokens)}, self._params(op))
                priority = {"priority": op.priority} if op.priority else {}
                if loop:
                    loop.run_until_complete(engine.add_request_async(*request, **priority))
                else:
                    engine.add_request(*request, **priority)
            case Abort():
                engine.abort_request(op.id)
            case _:
                raise unhandled(op)
        self._probe.note_endings()

    def _params(self, add: Add) -> Any:
        vocabulary = self._engine.model_config.get_vocab_size()
        return SamplingParams(**sampling_arguments(add, self.profile, vocabulary, _stop_at))

    def _snapshot(self) -> Snapshot:
        pools = (self._slots.pool(), *self._probe.block_pools())
        return Snapshot(pools, tuple(getattr(self._engine.scheduler[0], PENDING_TABLE)))

    whole_snapshot = _snapshot

    def tables_holding(self, names: Collection[str]) -> request_tables.Tables:
        return request_tables.tables_holding((self._engine,), names)


def _stop_at(position: int) -> dict[str, Any]:
    def process(generated: list[int], logits: Any) -> Any:
        logits[STOP_TOKEN] += 100.0 if len(generated) + 1 >= position else -1000.0
        return logits

    return {"logits_processors": [process]}
