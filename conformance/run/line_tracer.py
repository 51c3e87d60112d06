"""Beside the engine: which lines of vLLM's request and cache code have run, in this process.

They come from Python's own tracing hook, so no code is changed.
"""

import sys
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FrameType
from typing import Any

from conformance.observation.events import Observation
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Op

# Below vllm/.
WATCHED = (
    "v1/core/",
    "v1/request.py",
    "v1/engine/output_processor.py",
    "v1/engine/parallel_sampling.py",
)
Line = tuple[str, int]
_Apply = Callable[[Op, Tokens], Observation]


class LineTracer:
    def __init__(self, root: str, changed: Mapping[str, Collection[int]]) -> None:
        self._root, self._changed = f"{root}/", changed
        self._new: list[Line] = []
        # For each function, by whether only changed lines are wanted: those that have not run.
        self._awaited: dict[bool, dict[CodeType, set[int]]] = {False: {}, True: {}}

    def take_new(self) -> list[Line]:
        new, self._new[:] = list(self._new), []
        return new

    def tracing(self, apply: _Apply, only_changed: bool) -> _Apply:
        awaited = self._awaited[only_changed]

        def entering(frame: FrameType, *_: object) -> Any:
            if (lines := awaited.get(code := frame.f_code)) is None:
                lines = awaited[code] = self._wanted(code, only_changed)
            if not lines:
                return None

            def moving(frame: FrameType, *_: object) -> Any:
                if frame.f_lineno in lines:
                    lines.remove(frame.f_lineno)
                    self._new.append((code.co_filename.removeprefix(self._root), frame.f_lineno))
                return moving

            return moving

        def traced(op: Op, tokens: Tokens) -> Observation:
            before = sys.gettrace()
            sys.settrace(entering)
            try:
                return apply(op, tokens)
            finally:
                sys.settrace(before)

        return traced

    def _wanted(self, code: CodeType, only_changed: bool) -> set[int]:
        file = code.co_filename.removeprefix(self._root)
        if file not in self._changed and (only_changed or not file.startswith(WATCHED)):
            return set()
        lines = {line for _, _, line in code.co_lines() if line} - {code.co_firstlineno}
        return lines.intersection(self._changed[file]) if only_changed else lines
