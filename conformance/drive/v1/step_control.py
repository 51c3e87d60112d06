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
from functools import wraps
from typing import Any, NamedTuple

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

from conformance.drive.setup import Setup
from conformance.drive.v1 import crash_file
from conformance.drive.v1.emptying import Emptier
from conformance.drive.v1.profile import driven_profile
from conformance.errors import EngineError
from conformance.observation.events import Event
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Census, Snapshot
from conformance.probes import failures
from conformance.probes.hooks import recipes_of, watch
from conformance.probes.names import whichever
from conformance.probes.request_tables import Tables
from conformance.probes.v1.core import CoreProbe
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import FailCopy, Transfer
from conformance.trace.surface import CALLS

CALL = "conformance_call"
_STEPS_TO_DRAIN = 500  # they stand for `shutdown_timeout`, after which the launcher kills the core
_run_engine_core = EngineCoreProc.run_engine_core


class Arriving(NamedTuple):
    """Among the events, on the http front: the core takes this request next."""

    name: str
    snapshot: Snapshot | None  # None if nothing has happened since the last


def run_core(*args: Any, **kwargs: Any) -> None:
    """What the core's process runs, be it forked or spawned."""
    construct = EngineCoreProc.__init__

    def __init__(core: Any, *args: Any, **kwargs: Any) -> None:
        with recipes_of(Scheduler) as recipes:
            construct(core, *args, **kwargs)
        _StepControl(core, recipes[Scheduler])

    EngineCoreProc.__init__ = __init__
    crash_file.leave_if_start_fails(EngineCoreProc)
    _run_engine_core(*args, **kwargs)


class _StepControl:
    def __init__(self, core: Any, new_scheduler: Callable[[], Any]) -> None:
        self._core, self._new_scheduler = core, new_scheduler
        self._events: list[Any] = []
        self._before_failure: list[Event] = []
        self._probe: CoreProbe | None = None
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
        setattr(core, CALL, self._call)
        pausing = ("pause_scheduler", "_reset_caches", "sleep", "wake_up")
        refusing = (name for name in dir(core) if name in CALLS and CALLS[name].may_refuse)
        for method in ("run_busy_loop", "reset_prefix_cache", *pausing, *refusing, CALL):
            self._leave_word_from(method)

    def attach(self, options: WorkerOptions, setup: Setup, *for_profile: Any) -> Profile:
        if setup.front == "http":
            watch(self._core, "_handle_client_request", before=self._mark_arrival)
        self._probe = CoreProbe(self._core, options, self._events)
        self._emptier = Emptier(self._core, self._new_scheduler, self._probe)
        return driven_profile(self._core, setup, *for_profile)

    def reset(self) -> tuple[list[Event], Snapshot]:
        self._core._idle_state_callbacks.clear()
        self._emptier.empty()
        self._events.clear()
        self._before_failure.clear()
        return self.observe()

    def observe(self, whole: bool = False) -> tuple[list[Event], Snapshot]:
        assert self._probe
        self._probe.scheduler.note_endings()
        snapshot = self._probe.snapshot(whole)
        events = self._events.copy()
        self._events.clear()
        return events, snapshot

    def compile(self, names: list[str], fails: bool) -> None:
        self._emptier.compiler.compile(names, fails)

    def fail_copy(self, op: FailCopy) -> None:
        self._emptier.fail_copy(op)

    def end_transfer(self, op: Transfer) -> None:
        self._core.scheduler.connector.end(op)

    def tables_holding(self, names: Collection[str]) -> Tables:
        assert self._probe
        return self._probe.tables_holding(names)

    def census(self) -> Census:
        assert self._probe
        return self._probe.census()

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

    def _call(self, message: bytes) -> "bytes | Future[bytes]":
        method, arguments = pickle.loads(message)
        reply = getattr(self, method)(*arguments)
        return reply if isinstance(reply, Future) else pickle.dumps(reply)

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

    def _leave_word_from(self, method: str) -> None:
        original = getattr(self._core, method)

        def telling(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except Exception as error:
                # The core outlives a pause that fails, and must not tell these a second time.
                self._before_failure += self._events
                self._events.clear()
                try:
                    in_worker = self._probe.workers.failure() if self._probe else None
                    crash_file.leave(
                        [*self._before_failure, *self._events, in_worker or failures.failed(error)]
                    )
                except EngineError as ours:
                    crash_file.leave(ours, unless_left=True)
                raise

        setattr(self._core, method, wraps(original)(telling))
