"""In the core's own process: let vLLM's busy loop take a step only when the trace says so.

Our calls come as vLLM's utility calls, on the sockets that carry requests and outputs. Both keep
their order. So when a call is answered, the core has handled all that the front end sent before it,
and the front end has received all that the core sent before the answer. Nothing need sleep.
"""

import pickle
import signal
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from vllm.v1.engine import EngineCoreRequestType

from conformance.drive.setup import Setup
from conformance.drive.v1 import crash_file
from conformance.drive.v1.core_control import CoreControl
from conformance.errors import EngineError
from conformance.observation.events import Event
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Snapshot
from conformance.probes.hooks import watch
from conformance.probes.names import whichever
from conformance.probes.v1.worker import WorkerOptions

_STEPS_TO_DRAIN = 500  # they stand for `shutdown_timeout`, after which the launcher kills the core


class Arriving(NamedTuple):
    """Among the events, on the http front: the core takes this request next."""

    name: str
    snapshot: Snapshot | None  # None if nothing has happened since the last


class StepControl(CoreControl):
    def __init__(self, core: Any, new_scheduler: Callable[[], Any]) -> None:
        super().__init__(core, new_scheduler)
        self._before_failure: list[Event] = []
        self._permit: Future[bytes] | None = None
        self._halts_in_step = False
        self._stopping: Future[bytes] | None = None
        self._last_steps = _STEPS_TO_DRAIN
        self._busy_loop, core.run_busy_loop = core.run_busy_loop, self._run_until_stopped
        self._step = core._process_engine_step
        core._process_engine_step = self._step_if_permitted
        # The earliest that a release looks at its inputs once the model has been set running.
        in_step = whichever("EngineCore", "_wait_for_output", "_process_aborts_queue")
        watch(core, in_step, before=self._halt_if_asked)
        self._deferred_inputs = core._deferred_inputs if in_step == "_wait_for_output" else ()

    def attach(self, options: WorkerOptions, setup: Setup, *for_profile: Any) -> Profile:
        if setup.front == "http":
            watch(self._core, "_handle_client_request", before=self._mark_arrival)
        return super().attach(options, setup, *for_profile)

    def reset(self) -> tuple[list[Event], Snapshot]:
        self._before_failure.clear()
        return super().reset()

    def step(self, halts: bool) -> "Future[bytes] | None":
        """With `halts`, it answers while the model runs, and goes on at the next call."""
        if not self._core.has_work():
            return None
        self._permit, self._halts_in_step = Future(), halts
        return self._permit

    def shut_down(self) -> "Future[bytes]":
        """It is answered once the busy loop has ended. Until then the core steps by itself."""
        self._stopping = Future()
        signal.raise_signal(signal.SIGTERM)
        return self._stopping

    def _run_until_stopped(self) -> None:
        try:
            self._busy_loop()
        except SystemExit:
            if self._stopping:
                self._stopping.set_result(pickle.dumps(None))
                # It would close its socket with its last outputs unsent.
                threading.Event().wait()
            raise

    def _mark_arrival(self, kind: Any, request: Any) -> None:
        if kind == EngineCoreRequestType.ADD:
            assert self._probe
            self._probe.scheduler.note_endings()
            snapshot = self._probe.snapshot() if self._events else None
            self._events.append(Arriving(request[0].request_id, snapshot))

    def _step_if_permitted(self, *args: object, **kwargs: object) -> None:
        if self._stopping:
            self._last_steps -= 1
            if not self._last_steps:
                raise SystemExit
            self._step(*args, **kwargs)
            return
        if self._permit is None:
            self._await_input(lambda inputs: bool(inputs or self._deferred_inputs))
            return
        self._step(*args, **kwargs)
        if self._permit:
            self._answer(None if self._halts_in_step else self.observe())

    def _halt_if_asked(self) -> None:
        if self._permit and self._halts_in_step:
            self._answer(None)
            utility = EngineCoreRequestType.UTILITY
            self._await_input(lambda inputs: any(kind == utility for kind, _ in inputs))

    def _answer(self, reply: object) -> None:
        assert self._permit
        permit, self._permit = self._permit, None
        permit.set_result(pickle.dumps(reply))

    def _await_input(self, has_come: Callable[[Collection[Any]], bool]) -> None:
        """It stays in the queue, for vLLM to take."""
        inputs = self._core.input_queue
        with inputs.not_empty:
            inputs.not_empty.wait_for(lambda: has_come(inputs.queue))

    def _note_failure(self) -> None:
        # The core outlives a pause that fails, and must not tell these a second time.
        self._before_failure += self._events
        self._events.clear()
        if isinstance(failure := self._failure_now(), EngineError):
            crash_file.leave(failure, unless_left=True)
        else:
            crash_file.leave([*self._before_failure, *self._events, failure])
