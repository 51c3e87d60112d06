"""Apply an operation, observe, update the ledger and check every invariant.

Fuzzing, replaying and shrinking all go through `Run`, so none can disagree with another.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from conformance import invariants
from conformance.engines import Engine, Unsupported
from conformance.extensions import ADDED
from conformance.findings.timeline import Row
from conformance.findings.violations import Signature, Violation
from conformance.invariants import output_isolation, progress
from conformance.model import reach
from conformance.model.ledger import Ledger
from conformance.model.requests import Call, Phase
from conformance.model.timeline import row_of
from conformance.model.transition import Drained
from conformance.observation.events import Output
from conformance.observation.profile import Feature, Profile
from conformance.observation.tokens import Tokens
from conformance.trace.errors import BadInput
from conformance.trace.ops import (
    STEP,
    Abort,
    Add,
    Append,
    Finish,
    Op,
    Pause,
    Read,
    ResetPrefixCache,
    Resume,
    Step,
    tokens_of,
)

_MOST_RUN_ALONE = 8


@dataclass
class Sighting:
    """Where in a run a signature first showed, and how often it did."""

    violation: Violation
    transition: int = -1  # -1 where it was in none of this run's
    ops: tuple[Op, ...] = ()  # those up to then, the drain's own included
    needs_drain: bool = False  # it shows only in the checks that end the drain
    follows: Signature | None = None
    count: int = 1


def needs(op: Op) -> Iterable[Feature]:
    match op:
        case Add():
            wanted = {
                Feature.PRIORITY: op.priority,
                Feature.RESUMABLE: op.resumable,
                Feature.STREAMS: not op.reads,
                Feature.LATE_STOP: (op.stops_at or 0) > 1,
            }
            return [feature for feature, is_wanted in wanted.items() if is_wanted]
        case Step(hold=True) | Abort(hang_up=True) | Abort(mid_step=True) | Read():
            return [Feature.STREAMS]
        case ResetPrefixCache():
            return [Feature.CACHE_RESET]
        case Pause() | Resume():
            return [Feature.PAUSE]
    return []


class Run:
    """One example on one engine, from empty. It stops at its first error unless told to go on."""

    def __init__(
        self,
        engine: Engine,
        *,
        go_on: bool = False,
        timeline: bool = False,
        journal: Callable[[Op], None] | None = None,
    ) -> None:
        self.ledger = Ledger(engine.profile, engine.reset())
        self.ops: list[Op] = []
        self.sightings: dict[Signature, Sighting] = {}
        self.rows: list[Row] = []
        self.reached: Counter[str] = Counter()
        self.transitions = 0
        self.steps = 0
        self.stopped = False
        self._engine, self._journal = engine, journal
        self._go_on = go_on
        self._keeps_timeline = timeline
        self._draining = False
        self._reported: set[tuple[Signature, tuple[str, ...]]] = set()
        self._first_error_about: dict[str, Signature] = {}

    @property
    def profile(self) -> Profile:
        return self.ledger.profile

    def apply(self, op: Op) -> None:
        if self.stopped:
            return
        for feature in needs(op):
            if feature not in self.profile.features:
                raise Unsupported(f"this engine lacks {feature}")
        self.ops.append(op)
        if self._journal:
            self._journal(op)
        self._perform(op)

    def settle(self) -> None:
        """Let everything that is live come to its end, without an idle step."""
        ledger = self.ledger
        if ledger.paused:
            self.apply(Resume())
        while not self.stopped and (live := ledger.live()):
            if awaiting := [r for r in live if r.phase is Phase.AWAITING and r.call.is_open]:
                self.apply(Abort(awaiting[0].call.add.id))
            elif progress.is_stuck(ledger) or not any(request.is_runnable for request in live):
                self.stopped = True
            else:
                self.apply(STEP)
        while ledger.snapshot.is_transferring and not self.stopped:
            self.apply(STEP)
            self.stopped |= progress.is_stuck(ledger)
        if ledger.holds_outputs:
            self.apply(STEP)
        for call in ledger.latest_call.values():
            if call.is_open and not call.reads:
                self.apply(Read(call.add.id))

    def drain(self, compare_outputs: bool = True) -> None:
        """Finish what is live, pass one fresh request through, and check that nothing is left."""
        ledger, before_drain = self.ledger, len(self.ops)
        for violation in ADDED.check_machine(self) if ADDED.check_machine else ():
            self.fail(violation)
        self._draining = True
        self.settle()
        ended = {*ledger.latest_request, *ledger.latest_call}
        self._pass_fresh_request()
        if not self.stopped and (tables := self._engine.tables_holding(ended)):
            # A table that keeps a request differs from a record of the last step in lasting.
            self._pass_fresh_request()
            tables = {} if self.stopped else self._engine.tables_holding(ended)
        if self.stopped:
            return
        end = Drained(
            ledger.snapshot, ledger.calls[-1], tables, self._run_alone() if compare_outputs else {}
        )
        del self.ops[before_drain:]
        violations = [v for check in invariants.AFTER_DRAIN for v in check(ledger, end)]
        self._note(violations, needs_drain=True)
        self.stopped = True

    def fail(self, violation: Violation) -> None:
        """For a check that a plugin makes between operations."""
        if not self.stopped:
            self._note([violation], needs_drain=True)

    def _pass_fresh_request(self) -> None:
        name = "drain"
        while name in self.ledger.latest_call:
            name += "'"
        self.apply(Add(name, prompt=1, max_tokens=1))
        self.settle()

    def _perform(self, op: Op) -> None:
        match op:
            case Add():
                for single in op.singles():
                    self._add(single)
            case Step():
                # The ledger learns from a session's outputs that it awaits input.
                holds = op.hold and not any(r.call.add.resumable for r in self.ledger.live())
                for _ in range(op.times):
                    self._transition(Step(hold=True) if holds else STEP)
            case Read():
                self._read(op.id)
            case Abort():
                if not op.hang_up:
                    self._read(op.id)
                self._transition(op)
            case Finish():
                self._finish(op)
            case Append():
                self._append(op)
            case _:
                self._transition(op)

    def _add(self, add: Add) -> None:
        calls = self.ledger.latest_call
        if not self.stopped and add.id in calls and calls[add.id].is_open:
            raise BadInput(f"{add.id!r} is added again before its earlier use has ended")
        shared: Tokens = ()
        if add.prefix:
            of, length = add.prefix.of, add.prefix.tokens
            if call := calls.get(of):
                shared = call.prompt + (call.outputs[0].tokens if 0 in call.outputs else ())
            shared = shared[:length] + tokens_of(of, length)[len(shared) :]
        self._transition(add, shared + tokens_of(add.id, add.prompt)[len(shared) :])

    def _read(self, request_id: str) -> None:
        call = self.ledger.latest_call.get(request_id)
        if call and call.is_open and not call.reads:
            self._transition(Read(request_id))

    def _append(self, append: Append) -> None:
        call = self.ledger.latest_call.get(append.id)
        if call and call.is_open:
            if not call.add.resumable:
                raise BadInput(f"{append.id!r} is appended to, but was not added as resumable")
            if call.answered < len(call.inputs) and call.context >= self.profile.max_model_len:
                # Its empty answer and the next one's first token would come in one step. Outputs
                # share a list of tokens, so the two could not be told apart.
                return
            if not self.profile.admits(append.prompt) and Feature.STREAMS in self.profile.features:
                raise Unsupported("on this front an illegal append ends its request, unchecked")
            self._transition(append, tokens_of(f"{append.id}+{len(call.inputs)}", append.prompt))

    def _finish(self, finish: Finish) -> None:
        ledger = self.ledger
        call = ledger.latest_call.get(finish.id)
        while call and call.is_open and call.is_runnable and not (self.stopped or ledger.paused):
            self._transition(STEP)
            if progress.is_stuck(ledger):
                return

    def _transition(self, op: Op, tokens: Tokens = ()) -> None:
        if self.stopped:
            return
        ledger = self.ledger
        reach.count_before(ledger, op, self.reached)
        seen = self._engine.apply(op, tokens)
        ledger.record(op, tokens, seen)
        self.transitions += 1
        self.steps += type(op) is Step
        reach.count_after(ledger, self.reached)
        if self._keeps_timeline:
            self.rows.append(row_of(ledger, self._draining))
        violations: list[Violation] = []
        for on_events in invariants.ON_EVENTS:
            violations += on_events(ledger)
        if snapshot := seen.snapshot:
            for on_snapshot in invariants.ON_SNAPSHOT:
                violations += on_snapshot(ledger, snapshot)
        else:
            self.stopped = True
        if violations:
            self._note(violations)

    def _note(self, violations: Iterable[Violation], needs_drain: bool = False) -> None:
        for violation in violations:
            signature, about = violation.signature, violation.requests
            # A leak stays wrong at every later transition, and is one leak still.
            if (signature, about) in self._reported:
                continue
            self._reported.add((signature, about))
            earlier = [self._first_error_about.get(label, signature) for label in about]
            follows = earlier[0] if about and signature not in earlier else None
            if violation.severity == "error":
                self.stopped |= not self._go_on
                for label in about:
                    self._first_error_about.setdefault(label, signature)
            if sighting := self.sightings.get(signature):
                sighting.count += 1
                sighting.follows = follows and sighting.follows
            else:
                self.sightings[signature] = Sighting(
                    violation, self.transitions - 1, tuple(self.ops), needs_drain, follows
                )

    def _run_alone(self) -> dict[Call, Output]:
        alone: dict[Call, Output] = {}
        if Feature.STEADY_LOGPROBS not in self.profile.features:
            return alone
        comparable = filter(output_isolation.is_comparable, self.ledger.calls)
        for call in list(comparable)[-_MOST_RUN_ALONE:]:
            output, lone = run_alone(self._engine, call)
            for signature, sighting in lone.sightings.items():
                self.sightings.setdefault(signature, replace(sighting, transition=-1))
            if output is None:
                self.reached["outputs not compared: the lone run failed"] += 1
            else:
                self.reached["outputs compared"] += 1
                alone[call] = output
        return alone


def run_alone(engine: Engine, call: Call) -> tuple[Output | None, Run]:
    """The same request on the emptied engine. It has no output if that run fails."""
    lone = Run(engine)
    lone.ops.append(add := replace(call.add, prefix=None, reads=True, priority=0))
    lone._transition(add, call.prompt)
    lone.settle()
    return None if lone.stopped else lone.ledger.calls[0].outputs.get(0), lone
