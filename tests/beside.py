"""What tests and measurements run beside the engine. It may import only what runs there."""

import os
import signal
import time
from pathlib import Path

from conformance.observation.events import Executed
from conformance.run.run import Run

# As a patch, this file lets the engine server import `tests`.
if __name__ == "__patch__":
    import sys

    sys.path.append(str(Path(__file__).parents[1]))


class Recording:
    """An engine that keeps each call, and what came of it."""

    def __init__(self, server):
        self._server, self.calls, self.seen = server, [], []

    def __getattr__(self, name):
        return getattr(self._server, name)

    def apply(self, *call):
        self.calls.append(call)
        self.seen.append(self._server.apply(*call))
        return self.seen[-1]


def _recorded(server, ops, settles):
    engine = Recording(server)
    run = Run(engine, server.empty, server.log)
    run.play(ops)
    if settles:
        run.settle()
    return engine, run


def executions(server, ops):
    engine, _ = _recorded(server, ops, settles=False)
    return [event for seen in engine.seen for event in seen.events if isinstance(event, Executed)]


def keep_calls(server, ops):
    """For `time_calls`. Gives how many there are, or 0 if the run fails."""
    engine, run = _recorded(server, ops, settles=True)
    server.calls = engine.calls
    return 0 if run.stopped else len(engine.calls)


def time_calls(server, is_bare):
    """CPU seconds for those calls on a sync V1 engine, with its probes or without."""
    from vllm.exceptions import VLLMValidationError

    adapter = server._engine
    runner = adapter._core.model_executor.driver_worker.worker.model_runner
    apply, watched = adapter.apply, runner.execute_model
    if is_bare:
        apply = adapter._call
        _strip_probes(adapter)
        del runner.execute_model
    began = time.process_time()
    for call in server.calls:
        try:  # noqa: SIM105 - `suppress` would be timed too
            apply(*call)
        except VLLMValidationError:
            pass
    seconds = time.process_time() - began
    runner.execute_model = watched
    vars(adapter).pop("_note_outputs", None)
    return seconds


def _strip_probes(adapter):
    """A probe is an instance attribute in front of a method."""
    scheduler = adapter._core.scheduler
    cache = scheduler.kv_cache_manager
    for owner in (scheduler, cache, cache.block_pool, *cache.coordinator.single_type_managers):
        for name in [name for name in vars(owner) if callable(getattr(type(owner), name, None))]:
            delattr(owner, name)
    adapter._probe.scheduler.note_endings = adapter._note_outputs = lambda *_: None


def die_in_the_next_transition(run):
    run._engine.apply = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def answers_of_the_first_call(run):
    return run.ledger.calls[0].answered, run.ledger.calls[0].answered_tokens
