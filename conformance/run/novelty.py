"""Beside the engine: what an example reaches that none before it has, in this process.

That is a branch of vLLM's request and cache code, or a pair of things that happen to one request in
a row. Branches come from Python's own tracing hook, so no code is changed.
"""

import sys
from collections.abc import Callable
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from conformance.check.ledger import Ledger
from conformance.check.requests import Request
from conformance.observation.events import Filling, HandedOver, Observation
from conformance.observation.tokens import Tokens
from conformance.trace.ops import Append, Op

# Below vllm/.
WATCHED = (
    "v1/core/",
    "v1/request.py",
    "v1/engine/output_processor.py",
    "v1/engine/parallel_sampling.py",
)
_LINE_BITS = 20
_OF_THE_POOL = ("preempted", "admitted", "kept waiting")


class Branch(NamedTuple):
    file: str
    source: int  # a line, or 0 as its function begins
    target: int


Novelty = Branch | tuple[object, ...]


class Explorer:
    def __init__(self, root: str, more_files: tuple[str, ...]) -> None:
        self._root = f"{root}/"
        self._prefixes = tuple(self._root + place for place in (*WATCHED, *more_files))
        self._files: list[str] = []
        self._numbers: dict[str, int | None] = {}
        self._branches: dict[int, None] = {}
        self._states: set[tuple[object, ...]] = set()
        self.begin()

    def begin(self) -> None:
        self.found: dict[Novelty, int] = {}  # each with the operations that it took
        self._latest: dict[Request, tuple[object, int]] = {}
        self._counted = len(self._branches)
        self._engine: tuple[object, ...] = ()

    def tracing(
        self, apply: Callable[[Op, Tokens], Observation]
    ) -> Callable[[Op, Tokens], Observation]:
        numbers, branches = self._numbers, self._branches

        def entering(frame: FrameType, *_: object) -> Any:
            try:
                file = numbers[frame.f_code.co_filename]
            except KeyError:
                file = self._number(frame.f_code)
            if file is None:
                return None
            start = file

            def moving(frame: FrameType, *_: object) -> Any:
                nonlocal start
                line = frame.f_lineno or 0
                branches[start | line] = None
                start = file | line << _LINE_BITS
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

    def note(self, ledger: Ledger, operations: int) -> None:
        """After each transition."""
        if new := len(self._branches) - self._counted:
            self._counted += new
            for packed in islice(reversed(self._branches), new):
                rest, target = divmod(packed, 1 << _LINE_BITS)
                file, source = divmod(rest, 1 << _LINE_BITS)
                self.found[Branch(self._files[file], source, target)] = operations
        if not (happenings := _happenings(ledger)):
            return
        engine = self._engine = self._engine or _sort_of_engine(ledger)
        for request, what in happenings:
            before, when = self._latest.get(request, (None, ledger.decisions))
            self._latest[request] = what, ledger.decisions
            is_in_flight = ledger.decisions - when < ledger.profile.in_flight
            self._meet((*engine, before, is_in_flight, what), operations)
            if what[0] in _OF_THE_POOL:
                beside = frozenset(other[:2] for each, other in happenings if each is not request)
                sort = _sort_of_request(request), _room(ledger), ledger.profile.policy
                self._meet((engine[0], what[:2], beside, *sort), operations)

    def _meet(self, state: tuple[object, ...], operations: int) -> None:
        if state not in self._states:
            self._states.add(state)
            self.found[state] = operations

    def _number(self, code: CodeType) -> int | None:
        path = code.co_filename
        self._numbers[path] = None
        if path.startswith(self._prefixes):
            self._numbers[path] = len(self._files) << 2 * _LINE_BITS
            self._files.append(path.removeprefix(self._root))
        return self._numbers[path]


def _sort_of_engine(ledger: Ledger) -> tuple[object, ...]:
    profile = ledger.profile
    kinds = tuple(sorted({group.kind for group in profile.groups}))
    return kinds, profile.in_flight, profile.speculates, profile.connector


def _sort_of_request(request: Request) -> tuple[object, ...]:
    add = request.call.facts
    return add.resumable, add.n > 1, bool(request.loaded), request.preemptions.bit_length()


def _room(ledger: Ledger) -> int:
    """The blocks that are left, as none, a few or many."""
    return min(2, (ledger.profile.blocks - ledger.snapshot.blocks.held + 1) // 3)


def _happenings(ledger: Ledger) -> list[tuple[Request, tuple[object, ...]]]:
    last, block = ledger.last, ledger.profile.block_size
    happened: list[tuple[Request, tuple[object, ...]]] = []
    for request in last.preempted:
        is_in_prompt = request.furthest < request.call.context
        happened.append((request, ("preempted", last.decided, is_in_prompt)))
    for work in last.work:
        if work.tokens is not None:
            hit = "inside a block" if work.start % block else bool(work.start)
            is_whole = work.start + work.length >= len(work.tokens)
            request = ledger.latest_request[work.name]
            happened.append((request, ("admitted", hit, is_whole, bool(request.call.answered))))
    # It comes close to a stall.
    if last.decided and not (last.work or ledger.paused or ledger.running()):
        for request in islice(ledger.live(), 1):
            happened.append((request, ("kept waiting", request.phase.value)))
    for event in last.from_connector:
        if type(event) is Filling or (type(event) is HandedOver and event.keeps):
            happened.append((ledger.latest_request[event.name], (type(event).__name__,)))
    if type(last.op) is Append and last.call:
        happened += [(each, ("appended", each.phase.value)) for each in last.call.requests]
    for request in last.ended:
        happened.append((request, (request.ended_by, str(request.ended_while))))
    return happened
