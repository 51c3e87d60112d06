"""What tests and measurements run beside the engine. It may import only what runs there."""

import os
import signal
import sys
import time
from pathlib import Path

from conformance.observation.events import Executed
from conformance.probes import hooks
from conformance.run.run import Run


def _nothing(*_, **__):
    pass


# As a patch, this file lets the engine server import `tests`. With "bare", no probe is attached.
if __name__ == "__patch__":
    sys.path.append(str(Path(__file__).parents[1]))
    if globals()["ARGUMENT"] == "bare":
        hooks.watch.__code__ = _nothing.__code__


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


def calls_of(server, ops):
    """What the adapter is asked to do for these operations, or None if the run fails."""
    engine, run = _recorded(server, ops, settles=True)
    return None if run.stopped else engine.calls


class _LiveNames:
    """With no probe to say what vLLM has named a request, its front end is asked."""

    def __init__(self, output_processor):
        self._names = output_processor.external_req_ids

    def pop(self, request_id):
        return list(self._names.get(request_id, ()))


def time_calls(server, calls):
    """CPU seconds for those calls on a sync V1 engine, which may have been started bare."""
    from vllm.exceptions import VLLMValidationError

    adapter = server._engine
    apply = adapter.apply
    if hooks.watch.__code__.co_name == _nothing.__name__:
        apply = adapter._call
        del adapter._core.scheduler.kv_cache_manager.block_pool.free_blocks
        adapter._probe.scheduler.note_endings = adapter._note_outputs = _nothing
        adapter._compiling = _LiveNames(adapter._engine.output_processor)
    began = time.process_time()
    for call in calls:
        try:  # noqa: SIM105 - `suppress` would be timed too
            apply(*call)
        except VLLMValidationError:
            pass
    return time.process_time() - began


def die_in_the_next_transition(run):
    run._engine.apply = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def answers_of_the_first_call(run):
    return run.ledger.calls[0].answered, run.ledger.calls[0].answered_tokens


def apply_directly(server, op):
    """Past `Run`, which hands an adapter only what it is meant to take."""
    return server.apply(op, ())
