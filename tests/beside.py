"""What tests run beside the engine. It may import only what runs there."""

import os
import signal
import sys
from pathlib import Path

from conformance.observation.events import Executed
from conformance.run.run import Run

# As a patch, this file lets the engine server import `tests`.
if __name__ == "__patch__":
    sys.path.append(str(Path(__file__).parents[1]))


class _Recording:
    """An engine that keeps what came of each call."""

    def __init__(self, server):
        self._server, self.seen = server, []

    def __getattr__(self, name):
        return getattr(self._server, name)

    def apply(self, *call):
        self.seen.append(self._server.apply(*call))
        return self.seen[-1]


def executions(server, ops):
    Run(engine := _Recording(server), server.empty, server.log).play(ops)
    return [event for seen in engine.seen for event in seen.events if isinstance(event, Executed)]


def die_in_the_next_transition(run):
    run._engine.apply = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def answers_of_the_first_call(run):
    return run.ledger.calls[0].answered, run.ledger.calls[0].answered_tokens


def apply_directly(server, op):
    """Past `Run`, which hands an adapter only what it is meant to take."""
    return server.apply(op, ())
