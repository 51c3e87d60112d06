"""In a core's own process: answer our adapter, whose calls come as vLLM's utility calls."""

import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import wraps
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc

from conformance.drive.setup import Setup
from conformance.drive.v1 import crash_file
from conformance.drive.v1.emptying import Emptier
from conformance.drive.v1.profile import driven_profile
from conformance.errors import EngineError
from conformance.observation.events import Event, Failed
from conformance.observation.profile import Profile
from conformance.observation.snapshot import Census, Snapshot
from conformance.probes import failures
from conformance.probes.hooks import recipes_of
from conformance.probes.request_tables import Tables
from conformance.probes.v1.core import CoreProbe
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import FailCopy, Transfer
from conformance.trace.surface import CALLS

CALL = "conformance_call"
_run_engine_core = EngineCoreProc.run_engine_core


def run_core(control: type["CoreControl"], *args: Any, **kwargs: Any) -> None:
    """What a core's process runs, be it forked or spawned."""
    construct = EngineCoreProc.__init__

    def __init__(core: Any, *args: Any, **kwargs: Any) -> None:
        with recipes_of(Scheduler) as recipes:
            construct(core, *args, **kwargs)
        control(core, recipes[Scheduler])

    EngineCoreProc.__init__ = __init__
    crash_file.leave_if_start_fails(EngineCoreProc)
    _run_engine_core(*args, **kwargs)


class CoreControl(ABC):
    def __init__(self, core: Any, new_scheduler: Callable[[], Any]) -> None:
        self._core, self._new_scheduler = core, new_scheduler
        self._events: list[Any] = []
        self._probe: CoreProbe | None = None
        setattr(core, CALL, self._call)
        pausing = ("pause_scheduler", "_reset_caches", "sleep", "wake_up", "resume_scheduler")
        refusing = (name for name in dir(core) if name in CALLS and CALLS[name].may_refuse)
        for method in ("run_busy_loop", "reset_prefix_cache", *pausing, *refusing, CALL):
            self._note_failures_of(method)

    def attach(self, options: WorkerOptions, setup: Setup, *for_profile: Any) -> Profile:
        self._probe = CoreProbe(self._core, options, self._events)
        self._emptier = Emptier(self._core, self._new_scheduler, self._probe)
        return driven_profile(self._core, setup, *for_profile)

    def reset(self) -> tuple[list[Event], Snapshot]:
        self._core._idle_state_callbacks.clear()
        self._emptier.empty()
        self._events.clear()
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

    def _call(self, message: bytes) -> "bytes | Future[bytes]":
        method, arguments = pickle.loads(message)
        reply = getattr(self, method)(*arguments)
        return reply if isinstance(reply, Future) else pickle.dumps(reply)

    @abstractmethod
    def _note_failure(self) -> None:
        """The one that is being handled. Of most, vLLM tells the front end only a text."""

    def _failure_now(self) -> Failed | EngineError:
        error = sys.exc_info()[1]
        assert isinstance(error, Exception)
        try:
            return (self._probe.workers.failure() if self._probe else None) or failures.failed(
                error
            )
        except EngineError as ours:
            return ours

    def _note_failures_of(self, method: str) -> None:
        original = getattr(self._core, method)

        def noting(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except Exception:
                self._note_failure()
                raise

        setattr(self._core, method, wraps(original)(noting))
