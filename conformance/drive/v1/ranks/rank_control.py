"""In a rank's own process: hold its busy loop wherever it would wait for another process.

That is when it is idle, before each step, and before each collective. There it answers our calls,
which come on the socket for requests but never enter vLLM's queue. The other messages are kept out
of that queue too, until the trace lets the rank have them.
"""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import DPEngineCoreProc
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from conformance.drive.setup import Setup
from conformance.drive.v1.core_control import CALL, CoreControl
from conformance.drive.v1.ranks import collectives
from conformance.errors import EngineError
from conformance.observation.events import Event, Failed
from conformance.observation.profile import Feature, Profile
from conformance.observation.ranks import FORWARD, IDLE, READY, RankState
from conformance.observation.snapshot import Snapshot
from conformance.probes.hooks import watch
from conformance.probes.v1.worker import WorkerOptions

_COORDINATOR = -1  # among a core's clients
_Message = tuple[Any, Any]  # its kind, and what it says


class Report(NamedTuple):
    """From a rank that is held again."""

    state: RankState
    events: list[Event]
    snapshot: Snapshot | None  # None in a collective
    for_coordinator: list[bytes]
    has_call: bool  # of the operator's, which it has yet to take
    failure: Failed | EngineError | None


class _Restart(BaseException):
    """Out of the busy loop, from wherever that is held."""


class RankControl(CoreControl):
    def __init__(self, core: Any, new_scheduler: Callable[[], Any]) -> None:
        super().__init__(core, new_scheduler)
        self._ours: SimpleQueue[_Message] = SimpleQueue()
        self._requests: list[_Message] = []
        self._calls: list[_Message] = []
        self._for_coordinator: list[bytes] = []
        self._reply: Future[bytes] | None = None
        self._failure: Failed | EngineError | None = None
        self._may_step = self._restarts = self._is_emptying = False
        self._passes = 0
        self._busy_loop, core.run_busy_loop = core.run_busy_loop, self._run_again_and_again

    def attach(self, options: WorkerOptions, setup: Setup, *for_profile: Any) -> Profile:
        core, profile = self._core, super().attach(options, setup, *for_profile)
        self._computes = options.computes
        interval = core.dp_sync_interval if isinstance(core, DPEngineCoreProc) else 0
        features = profile.features - {Feature.ONE_CORE} | {Feature.RANKS, Feature.MESSAGES}
        if interval:
            # With experts, vLLM loads each for good, and refuses the one that has no room.
            features -= {Feature.ADAPTERS}
        return profile._replace(features=features, wave_interval=interval)

    def take_over(self) -> None:
        """Until this call, the rank runs by itself."""
        core, inputs = self._core, self._core.input_queue
        self._at_first = {n: v for n, v in vars(core).items() if type(v) in (bool, int, tuple)}
        self._take_inputs, core._process_input_queue = core._process_input_queue, self._before_step
        self._put, inputs.put_nowait = inputs.put_nowait, self._divert
        self._get, inputs.get = inputs.get, self._get_when_given
        self._send, core.output_queue.put_nowait = core.output_queue.put_nowait, self._sending
        if isinstance(core, DPEngineCoreProc):
            self._hold_at_collectives()

    def go_on(
        self, requests: bool, calls: bool, from_coordinator: Sequence[Sequence[bytes]], steps: bool
    ) -> "Future[bytes]":
        """With the messages of these kinds. It is answered where the rank is next held."""
        for kind, payload in from_coordinator:
            self._put((EngineCoreRequestType(kind), MsgpackDecoder().decode([payload])))
        for held in (self._calls * calls, self._requests * requests):
            for message in held:
                self._put(message)
        del self._calls[: len(self._calls) * calls]
        del self._requests[: len(self._requests) * requests]
        self._may_step, self._reply = steps, Future()
        return self._reply

    def restart(self) -> "Future[bytes]":
        self._restarts, self._reply = True, Future()
        return self._reply

    def _run_again_and_again(self) -> None:
        while True:
            with suppress(_Restart):
                try:
                    if self._restarts:
                        self._empty()
                    self._busy_loop()
                except Exception:  # noqa: BLE001 - it is noted, and the engine is at its end
                    self._failure = self._failure or self._failure_now()
                    while True:
                        self._hold("its end")

    def _empty(self) -> None:
        core = self._core
        self._restarts, self._passes, self._failure = False, 0, None
        vars(core).update(self._at_first)
        for held in (self._requests, self._calls, core.input_queue.queue):
            held.clear()
        # Before 0.35.0 any resume is a collective, which may start a wave. All ranks are here.
        self._is_emptying = True
        try:
            self.reset()
        finally:
            self._is_emptying = False
        vars(core).update(self._at_first)
        self._for_coordinator.clear()

    def _note_failure(self) -> None:
        self._failure = self._failure or self._failure_now()

    def _divert(self, message: _Message) -> None:
        """In the thread that reads the socket, so all that was sent before has been seen."""
        kind, content = message
        is_call = kind == EngineCoreRequestType.UTILITY
        if kind == EngineCoreRequestType.WAKEUP or (is_call and CALL in content):
            self._ours.put(message)
        else:
            (self._calls if is_call else self._requests).append(message)

    def _sending(self, item: Any) -> None:
        if type(item) is tuple and item[0] == _COORDINATOR:
            item[1].engine_index = self._core.engine_index
            self._for_coordinator += map(bytes, MsgpackEncoder().encode(item[1]))
        elif not self._restarts:
            self._send(item)

    def _get_when_given(self, block: bool = True) -> Any:
        while block and self._core.input_queue.empty():
            self._hold(IDLE)
        return self._get(block)

    def _before_step(self) -> None:
        self._take_inputs()
        while not self._may_step:
            self._hold(READY)
            if not self._may_step:
                self._take_inputs()
        self._may_step = False

    def _hold_at_collectives(self) -> None:
        def passing(decision: Any = None) -> None:
            if decision is None or decision.total_num_scheduled_tokens:
                self._passes += 1
                # The runner of `sim` makes no collective, so only its wait is kept.
                if not self._computes:
                    self._hold(FORWARD)

        watch(self._core.model_executor, "execute_dummy_batch", before=lambda: passing())
        watch(self._core.model_executor, "execute_model", before=lambda batch: passing(batch))
        collectives.gate_those_of_cores(self._hold)
        if self._computes:
            collectives.gate_those_of_runner(self._meets_in_pass)

    def _meets_in_pass(self, collective: str) -> bool:
        """A runner that is left half-way is unfit, so on a restart it ends its pass alone."""
        with suppress(_Restart):
            self._hold(FORWARD, collective)
        return not self._restarts

    def _hold(self, at: str, collective: str = "") -> None:
        if self._is_emptying:
            return
        if (reply := self._reply) and not self._restarts:
            self._reply = None
            reply.set_result(pickle.dumps(self._report(at, collective)))
        while not self._reply:
            kind, content = self._ours.get()
            if kind == EngineCoreRequestType.WAKEUP:
                raise SystemExit
            self._core._handle_client_request(kind, content)
        if self._restarts:
            raise _Restart

    def _report(self, at: str, collective: str) -> Report:
        core = self._core
        is_paused, is_asleep = core.is_scheduler_paused(), core.model_executor.is_sleeping
        state = RankState(at, is_paused, is_asleep, self._passes, collective)
        events, snapshot = (self._events.copy(), None) if state.is_blocked else self.observe()
        sent, failure = self._for_coordinator, self._failure
        self._events.clear()
        self._for_coordinator, self._failure = [], None
        return Report(state, events, snapshot, sent, bool(self._calls), failure)
