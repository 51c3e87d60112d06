"""Beside the engine: the lines of vLLM that this process ran before a violation showed."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from conformance.check.violations import Signature
from conformance.observation.events import Observation
from conformance.observation.tokens import Tokens
from conformance.run.line_tracer import Line
from conformance.run.run import Run
from conformance.trace.ops import Op

# A model's layers would be slow to follow, and hold no request's state.
_UNFOLLOWED = (
    "model_executor/",
    "logger.py",
    "logging_utils/",
    "envs.py",
    "utils/",
    "third_party/",
)


def latest_first(run: Run, root: str, ops: Sequence[Op], signature: Signature) -> list[Line]:
    ran: dict[tuple[str, int], None] = {}
    prefix, apply = f"{root}/", run.apply_to_engine
    unfollowed = tuple(prefix + each for each in _UNFOLLOWED)

    def moving(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            ran.pop(line := (frame.f_code.co_filename, frame.f_lineno), None)
            ran[line] = None
        return moving

    def entering(frame: FrameType, *_: object) -> Any:
        file = frame.f_code.co_filename
        return moving if file.startswith(prefix) and not file.startswith(unfollowed) else None

    def traced(op: Op, tokens: Tokens) -> Observation:
        before = sys.gettrace()
        sys.settrace(before if run.has_shown(signature) else entering)
        try:
            return apply(op, tokens)
        finally:
            sys.settrace(before)

    run.apply_to_engine = traced
    run.play(ops, until=signature)
    if not run.has_shown(signature):
        run.drain(compares=False, counts=False)
    return [(file.removeprefix(prefix), number) for file, number in reversed(ran)]
