"""Apply an operation, observe, update the ledger and check every invariant.

Fuzzing, replaying and shrinking all go through `Run`, so none can disagree with another. It runs
beside the engine, and logs each thing before it does it. `Handle` is the supervisor's handle.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from conformance.check import causes
from conformance.check.invariants import (
    output_isolation,
    progress,
    request_records,
    returns_to_rest,
)
from conformance.check.invariants.output_isolation import Comparable
from conformance.check.invariants.returns_to_rest import Suspects
from conformance.check.ledger import Ledger
from conformance.check.monitor import Monitor
from conformance.check.requests import Call, Phase
from conformance.check.violations import Signature, Violation, ViolationFilter
from conformance.drive.engine import Engine
from conformance.errors import BadInput, Unsupported
from conformance.findings.timeline import Row
from conformance.observation.calls import KEEP, SEND, AddRequest
from conformance.observation.clients import SIBLING, Sent
from conformance.observation.events import Observation, Output
from conformance.observation.facts import CUMULATIVE
from conformance.observation.profile import Feature
from conformance.observation.snapshot import Census, Snapshot
from conformance.observation.tokens import EMBEDDED_TOKEN, IMAGE_TOKEN, Tokens
from conformance.run import record, situations
from conformance.run.fatal_calls import Hazards
from conformance.run.record import AS_APPLIED, ONE_MORE_STEP, ONE_STEP, Attempt, Entry, Found
from conformance.run.timeline import Rows, row_of
from conformance.run.transcript import Moment, moment_of
from conformance.trace.ops import (
    STEP,
    Abort,
    Add,
    Append,
    CallMethod,
    Compile,
    DelayMessages,
    Deliver,
    DeliverMessages,
    EndInput,
    FailCopy,
    Finish,
    LoadAdapter,
    OfPair,
    Op,
    Pause,
    Read,
    Release,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
    ShutDown,
    Step,
    Transfer,
    as_call,
    tokens_of,
)
from conformance.trace.surface import CALLS

_FOR_AN_ADD: tuple[tuple[Feature, Callable[[Add], object]], ...] = (
    (Feature.SAMPLING, lambda add: add.n > 1 or add.stop_after),
    (Feature.POOLING, attrgetter("per_token")),
    (Feature.EMBEDS, attrgetter("embeds")),
    (Feature.PRIORITY, attrgetter("priority")),
    (Feature.RESUMABLE, attrgetter("resumable")),
    (Feature.STREAMS, lambda add: not add.reads or add.hangs_up or add.slow_send or add.held_at),
    (Feature.ONE_CORE, attrgetter("held_at")),
    (Feature.RANKS, lambda add: add.rank is not None),
    (Feature.HTTP, attrgetter("needs_http")),
    (Feature.SPEECH, attrgetter("says")),
    (Feature.LATE_STOP, lambda add: (add.stops_at or 0) > 1 or add.stops_on_string),
    (Feature.SALT, attrgetter("salt")),
    (Feature.ADAPTERS, attrgetter("adapter")),
    (Feature.SCRIPT, attrgetter("is_scripted")),
    (Feature.SAMPLING, attrgetter("is_scripted")),
    (Feature.PAIR, attrgetter("prefill")),
    (Feature.IMAGES, attrgetter("images")),
    (Feature.TEXT, lambda add: add.grammar or add.stops_on_string),
    (Feature.PENALTIES, attrgetter("penalties")),
    (Feature.CACHE_EVENTS, attrgetter("reports_hits")),
    (Feature.CACHE_SKIP, attrgetter("skips_cache")),
    (Feature.PARAMS, attrgetter("params")),
    (Feature.OUTPUT_KINDS, lambda add: add.outputs != CUMULATIVE),
)
_FOR_A_METHOD = {
    "adapters": Feature.ADAPTERS,
    "counting": Feature.STATISTICS,
    "paused at rest": Feature.SLEEP,
}
# Empty steps follow one another faster than a thread or a device copies.
_MOST_CALLS_IN_TURN = 1000
_QUICK_POLLS, _POLL_SECONDS = 8, 0.01


def needs(op: Op) -> Iterable[Feature]:
    match op:
        case Add():
            return [feature for feature, is_needed in _FOR_AN_ADD if is_needed(op)]
        case Step(rank=int()) | Deliver():
            return [Feature.RANKS]
        case DelayMessages() | DeliverMessages(lost=False):
            return [Feature.MESSAGES]
        case Abort(mid_step=True) | Release():
            return [Feature.STREAMS, Feature.ONE_CORE]
        case Step(hold=True) | Abort(hang_up=True) | Read():
            return [Feature.STREAMS]
        case ShutDown():
            return [Feature.HTTP]
        case ResetPrefixCache():
            return [Feature.CACHE_RESET]
        case Pause():
            extras = {
                Feature.STREAMS: op.mode != KEEP or op.generation,
                Feature.SLEEP: op.sleep,
                Feature.DEEP_SLEEP: op.level == 2,
            }
            return [Feature.PAUSE, *filter(extras.get, extras)]
        case Resume():
            return [Feature.PAUSE]
        case CallMethod():
            extra = _FOR_A_METHOD.get(CALLS[op.method].when)
            return [Feature.METHODS, *filter(None, [extra])]
        case Transfer():
            return [Feature.HELD_TRANSFERS]
        case FailCopy():
            return [Feature.FAILING_COPIES]
        case LoadAdapter() | RemoveAdapter():
            return [Feature.ADAPTERS]
    return [Feature.PAIR] if isinstance(op, OfPair) else []


class LoneRun(NamedTuple):
    add: Add
    request: Comparable
    adapter: LoadAdapter | None = None  # to load first


class AtRest(NamedTuple):
    """What a drain leaves for the experiments that follow it."""

    lone_runs: list[LoneRun]
    suspects: Suspects
    calm_hits: dict[str, int]


class Run:
    """One example on one engine, from empty. It stops at its first error unless told to go on."""

    def __init__(
        self,
        engine: Engine,
        empty: Snapshot,
        log: Callable[[Entry], None],
        *,
        go_on: bool = False,
        rows: Rows | None = None,
        own_checks: Callable[[Row], list[Violation]] | None = None,
        is_shown: bool = False,
        apply: Callable[[Op, Tokens], Observation] | None = None,  # in place of the engine's
    ) -> None:
        self.profile = engine.profile
        self.monitor = Monitor(self.profile, empty)
        self.ledger = self.monitor.ledger
        self.adds: dict[Call, Add] = {}  # the operation that made each call
        self.reached: Counter[str] = Counter()
        self.sent: list[Sent] = []  # over HTTP
        self.operations = 0
        self.stopped = False
        self.hazards = Hazards()
        self.focus: Any = None  # the search's
        self.moments: list[Moment] | None = [] if is_shown else None
        self._engine, self._log = engine, log
        self._go_on, self._rows, self._own_checks = go_on, rows, own_checks
        self.apply_to_engine = apply or engine.apply
        self._latest_add: dict[str, Add] = {}  # of each client that may yet call the engine
        self._adapters: dict[Call, LoadAdapter] = {}  # what each call's adapter ID stood for
        self.census_when_empty = self.census()
        self._transitions = 0
        self._applied: Op = STEP
        self._draining = self._has_failed = False
        self._reported = ViolationFilter()

    def apply(self, op: Op) -> None:
        if self.stopped:
            return
        self.operations += 1
        if op == STEP and not self._has_failed:
            self._log(ONE_STEP)
            self._observe(STEP, ())
            return
        for feature in needs(op):
            if feature not in self.profile.features:
                raise Unsupported(f"this engine lacks {feature}")
        self._log(record.applied(op))
        self._applied = op
        self._perform(op)

    def play(self, ops: Iterable[Op], until: Signature | None = None) -> None:
        for op in ops:
            self.apply(op)
            if self.has_shown(until):
                return

    def has_shown(self, signature: Signature | None) -> bool:
        return signature in self._reported.signatures

    def play_alone(self, lone_run: LoneRun) -> Output | None:
        """Its last output, unless the run fails."""
        if lone_run.adapter:
            self.apply(lone_run.adapter)
        self._log(record.applied(lone_run.add))
        self._transition(lone_run.add, lone_run.request.prompt)
        self.settle()
        calls = self.ledger_of(lone_run.add.id).calls
        return None if self.stopped or not calls else calls[0].outputs.get(0)

    def settle(self) -> None:
        """Let everything that is live come to its end, without an idle step."""
        ledger = self.ledger
        if ledger.paused:
            self.apply(Resume())
        self._settle_calls()
        # A server calls the engine again as a client reads on, or as its last call is answered.
        for _ in range(_MOST_CALLS_IN_TURN):
            if self.stopped or not ledger.clients:
                return
            for name in [name for name, client in ledger.clients.items() if client.is_unread]:
                self.apply(Read(name))
            self._settle_calls()
        self.stopped = True

    def _settle_calls(self) -> None:
        ledger = self.ledger
        for name in [name for name, client in ledger.clients.items() if client.held_at]:
            self.apply(Release(name))
        self._compile_all()
        awaiting = ledger.in_phase[Phase.AWAITING]
        while not self.stopped and (ledger.runnable or awaiting):
            if session := next((r.call for r in awaiting if r.call.is_open), None):
                self.apply(Abort(session.facts.id))
            elif progress.is_stuck(ledger) or not ledger.runnable:
                self.stopped = True
            else:
                self._step_on(self.apply)
        while ledger.is_transferring and not self.stopped:
            self._step_on(self.apply)
            self.stopped |= progress.is_stuck(ledger)
        if ledger.holds_outputs:
            self.apply(STEP)
        for call in list(ledger.latest_call.values()):
            if call.has_unread:
                self.apply(Read(self.client_of(call)))

    def ledger_of(self, name: str) -> Ledger:
        """The one that knows of that ID."""
        return self.ledger

    def client_of(self, call: Call) -> str:
        """The ID by which operations name it."""
        return self.adds[call].id

    def drain(self, compares: bool = True, counts: bool = True) -> AtRest | None:
        """Finish what is live, pass one fresh request through, and check that nothing is left."""
        ledger, before_drain = self.ledger, self.operations
        self._draining = True
        self.settle()
        violations = self._left_behind({*ledger.latest_request, *ledger.latest_call})
        if self.stopped:
            return None
        self._log(record.Drained(before_drain))
        self._note(violations, needs_drain=True)
        self.stopped = True
        compares &= self.profile.features.issuperset(output_isolation.NEEDS)
        counts &= before_drain <= returns_to_rest.LONGEST_TRACE and not self._has_failed
        return AtRest(
            self.lone_runs() if compares else [],
            self._suspects() if counts and not ledger.forgotten else {},
            # With other settings the balancer would choose other ranks.
            ledger.reuse.calm.hits if ledger.reuse and self.profile.ranks == 1 else {},
        )

    def census(self, after_reset: bool = False) -> Census:
        return self._engine.census(after_reset) if Feature.CENSUS in self.profile.features else {}

    def come_to_rest(self) -> None:
        self.settle()
        self._pass_fresh_request()
        # What waits for the core to be idle is called only once the worker has heard of the end.
        self.apply(Step(self.profile.in_flight + 1))

    def _suspects(self) -> Suspects:
        rounds = [self.census_when_empty, self.census()]
        has_caches = any(rounds[-1][name].is_cache for name in returns_to_rest.moving(rounds))
        return returns_to_rest.suspects(rounds, self.census(after_reset=True) if has_caches else {})

    def lone_runs(self, most: int = output_isolation.MOST_RUN_ALONE) -> list[LoneRun]:
        return list(map(self._lone_run, output_isolation.comparable(self.ledger, most)))

    def _lone_run(self, request: Comparable) -> LoneRun:
        facts, add = request.facts, self.adds[call := self.ledger.calls[request.number]]
        add = replace(add, prefix=None, reads=True, priority=0, outputs=CUMULATIVE)
        add = replace(add, held_at="", held_after=0, rank=None)
        add = replace(add, prompt=facts.prompt, max_tokens=facts.max_tokens)
        return LoneRun(replace(add, penalties=facts.penalties), request, self._adapters.get(call))

    def forget_settled(self) -> None:
        """For a run with no end, whose operations never name a request that has ended."""
        calls = len(self.ledger.calls)
        if not self.stopped:
            self._note(self.monitor.forget_settled(self._engine.tables_holding), needs_drain=True)
        if len(self.ledger.calls) < calls:
            self.adds = {call: self.adds[call] for call in self.ledger.calls}

    def fail(self, violation: Violation) -> None:
        """For a check that a plugin makes between operations."""
        if not self.stopped:
            self._note([violation], needs_drain=True)

    def _compile_all(self) -> None:
        for call in dict.fromkeys(each.call for each in self.ledger.in_phase[Phase.COMPILING]):
            self.apply(Compile(self.client_of(call)))

    def _step_on(self, do: Callable[[Op], None]) -> None:
        """A step toward an end. Transfers that everything waits for are let end first."""
        ledger = self.ledger
        if ledger.transfers.awaited and ledger.steps_awaiting_trace >= self.profile.in_flight:
            for name in dict.fromkeys(
                request.call.facts.id for request in ledger.transfers.awaited
            ):
                do(Transfer(name))
        elif self.profile.copies_take_time and ledger.steps_transferring > _QUICK_POLLS:
            time.sleep(_POLL_SECONDS)
        do(STEP)

    def _left_behind(self, ended: Collection[str]) -> list[Violation]:
        calls = len(self.ledger.calls)
        self._pass_fresh_request()
        if not self.stopped and len(self.ledger.calls) == calls:
            return [request_records.REFUSED_AT_REST]
        if not self.stopped and (tables := self._engine.tables_holding(ended)):
            # A table that keeps a request differs from a record of the last step in lasting.
            self._pass_fresh_request()
            tables = {} if self.stopped else self._engine.tables_holding(ended)
        if self.stopped:
            return []
        return self.monitor.check_drained(self._engine.whole_snapshot(), tables)

    def _pass_fresh_request(self) -> None:
        self.apply(Add(self._fresh_id(), prompt=1, max_tokens=1))
        self.settle()

    def _fresh_id(self) -> str:
        name = "drain"
        while any(name in ledger.latest_call for ledger in self._ledgers()):
            name += "'"
        return name

    def _ledgers(self) -> tuple[Ledger, ...]:
        return (self.ledger,)

    def _perform(self, op: Op) -> None:
        if self.ledger.clients and not isinstance(op, Add):
            self._let_sends_pass(op)
        match op:
            case Add():
                for single in op.singles():
                    self._add(single)
            case Step():
                # The ledger learns from a session's outputs that it awaits input.
                live = (request for ledger in self._ledgers() for request in ledger.live())
                one = Step(1, op.hold and not any(r.call.facts.resumable for r in live), op.rank)
                for _ in range(op.times):
                    self._transition(STEP if one == STEP else one)
            case Read():
                self._read(op.id)
            case Release():
                self._release(op.id)
            case Abort():
                if not op.hang_up:
                    self._read(op.id)
                self._transition(op)
            case Finish():
                self._finish(op)
            case Append():
                self._append(op)
            case EndInput():
                if self._session_taking_input(op):
                    self._transition(op)
            case Compile():
                for call in self.ledger.calls_of(op.id):
                    if call.is_compiling:
                        self._transition(replace(op, id=call.facts.id))
            case Pause() | Resume():
                self._await_clearing()
                self._transition(op)
            case Transfer():
                self._end_transfer(op)
            case LoadAdapter():
                self._load_adapter(op)
            case CallMethod():
                self._call_method(op)
            case ResetPrefixCache() | RemoveAdapter() | FailCopy() | ShutDown():
                self._transition(op)
            case _:
                assert isinstance(op, OfPair), op

    def _add(self, add: Add) -> None:
        if self.ledger.clients:
            self._let_sends_pass(add)
        if not self.stopped and self.ledger_of(add.id).is_in_use(add.id):
            raise BadInput(f"{add.id!r} is added again before its earlier use has ended")
        if self.ledger.rejects_adds and add.is_scripted:
            raise Unsupported("a refusal that a connector hears of is not modelled")
        if SIBLING in add.id and Feature.HTTP in self.profile.features:
            raise Unsupported(f"on this front an ID cannot have {SIBLING} in it")
        self._before_arrival()
        self._transition(add, self._prompt_for(add))

    def _before_arrival(self) -> None:
        if self.ledger.rejects_adds and self.ledger.holds_outputs:
            # Its refusal comes after those.
            self._transition(STEP)

    def _release(self, name: str) -> None:
        if name in self.ledger.clients and self.ledger.clients[name].held_at:
            self._before_arrival()
            self._transition(Release(name))

    def _let_sends_pass(self, op: Op) -> None:
        """The core's socket keeps its order, so nothing overtakes a send that waits."""
        if isinstance(op, Step | Finish | Compile | Transfer):
            return
        own = op.id if isinstance(op, Read) or (isinstance(op, Abort) and op.hang_up) else None
        for name, client in list(self.ledger.clients.items()):
            if client.held_at == SEND and name != own:
                self._release(name)

    def _load_adapter(self, op: LoadAdapter) -> None:
        """An operator replaces an adapter only while nobody uses it."""
        ledger = self.ledger
        is_same = op.identity == ledger.adapters.get(op.adapter, LoadAdapter(op.adapter)).identity
        users = (request.call.facts for each in self._ledgers() for request in each.unsettled)
        if is_same or (all(facts.adapter != op.adapter for facts in users) and not ledger.clients):
            self._on_every_engine(op)

    def _on_every_engine(self, op: Op) -> None:
        self._transition(op)

    def _call_method(self, op: CallMethod) -> None:
        if op.method not in self.profile.methods:
            raise Unsupported(f"this engine has no method {op.method}")
        ledger, when = self.ledger, CALLS[op.method].when
        is_at_rest = not (ledger.live() or ledger.clearing or ledger.is_transferring)
        is_at_rest &= not ledger.clients
        is_paused = ledger.paused and not (ledger.asleep or ledger.unsettled)
        holds = {
            "running": not ledger.paused,
            "at rest": is_at_rest,
            "paused at rest": is_at_rest and is_paused,
        }
        if holds.get(when, True):
            self._transition(op)

    def _prompt_for(self, add: Add) -> Tokens:
        shared: Tokens = ()
        if add.prefix:
            of, length = add.prefix.of, add.prefix.tokens
            # One that began as a told prompt does would be told too.
            if (call := self.ledger_of(of).latest_call.get(of)) and not self.adds[call].says:
                shared = call.prompt + (call.outputs[0].tokens if 0 in call.outputs else ())
            shared = shared[:length] + tokens_of(of, length)[len(shared) :]
        prompt = shared + add.own_tokens()[len(shared) :]
        if add.images and self.profile.renders_images:
            pairs = zip(prompt, add.own_tokens(), strict=True)
            prompt = tuple(own if token == IMAGE_TOKEN else token for token, own in pairs)
        for inset in add.insets:
            if add.images and inset.tokens > (most := self.profile.largest_image):
                raise Unsupported(f"this engine has no room for an image of over {most} tokens")
            holder = IMAGE_TOKEN if add.images else EMBEDDED_TOKEN
            prompt = prompt[: inset.at] + (holder,) * inset.tokens + prompt[inset.end :]
        return prompt

    def _end_transfer(self, op: Transfer) -> None:
        if op.rank is not None and op.rank >= self.profile.workers:
            raise Unsupported(f"this engine has no worker of rank {op.rank}")
        awaited = self.ledger.transfers.awaited.items()
        if any(r.call.facts.id == op.id and op.rank in (None, *ranks) for r, ranks in awaited):
            self._transition(op)

    def _await_clearing(self) -> None:
        """A caller waits for the answer to such a pause before it asks for more."""
        while self.ledger.clearing and not self.stopped:
            self._step_on(self._transition)
            self.stopped |= progress.is_stuck(self.ledger)

    def _read(self, request_id: str) -> None:
        client, calls = self.ledger.clients.get(request_id), self.ledger.calls_of(request_id)
        if (client and client.is_unread) or any(call.has_unread for call in calls):
            self._transition(Read(request_id))

    def _session_taking_input(self, op: Append | EndInput) -> Call | None:
        call = self.ledger.latest_call.get(op.id)
        if not call or not call.is_open or call.input_has_ended or call.is_dismissed:
            return None
        if not call.facts.resumable:
            how = "is appended to" if isinstance(op, Append) else "has its input ended"
            raise BadInput(f"{op.id!r} {how}, but was not added as resumable")
        return call

    def _append(self, append: Append) -> None:
        if call := self._session_taking_input(append):
            if call.answered < len(call.inputs) and call.context >= self.profile.max_model_len:
                # Its empty answer and the next one's first token would come in one step. Outputs
                # share a list of tokens, so the two could not be told apart.
                return
            if not self.profile.admits(append.prompt) and Feature.STREAMS in self.profile.features:
                raise Unsupported("on this front an illegal append ends its request, unchecked")
            self._transition(append, tokens_of(f"{append.id}+{len(call.inputs)}", append.prompt))

    def _finish(self, finish: Finish) -> None:
        ledger = self.ledger
        while not (self.stopped or ledger.paused) and any(
            call.is_open and call.is_runnable for call in ledger.calls_of(finish.id)
        ):
            self._step_on(self._transition)
            if progress.is_stuck(ledger):
                return

    def _transition(self, op: Op, tokens: Tokens = ()) -> None:
        if self.stopped:
            return
        # Before a first error, nothing that is live can be to blame for a crash.
        if self._has_failed or type(op) is ResetPrefixCache:
            self._log(Attempt(op, *causes.before_crash(self.ledger, as_call(op))))
        elif op is STEP or op is self._applied:
            self._log(ONE_MORE_STEP if op is STEP else AS_APPLIED)
        else:
            self._log(record.attempted(op))
        if op is not STEP:
            situations.count_before(self.ledger, op, self.reached)
        self._observe(op, tokens)

    def _observe(self, op: Op, tokens: Tokens) -> None:
        seen = self.apply_to_engine(op, tokens)
        if type(op) is Add:
            self._latest_add = {name: self._latest_add[name] for name in self.ledger.clients}
            self._latest_add[op.id] = op
        violations: list[Violation] = []
        sent_before = len(self.sent)
        for earlier in seen.earlier:
            self._follow(earlier)
            violations += self.monitor.check(earlier.snapshot)
        self._follow(seen)
        is_unsent = type(op) is Add and len(self.sent) == sent_before
        if is_unsent and Feature.HTTP in self.profile.features:
            self.reached[situations.BELOW_HTTP] += 1
        if self.moments is not None:
            self.moments.append(moment_of(self.operations, op, seen))
        if self._rows:
            if row := self._row(op):
                self._log(row)
            else:
                self._rows = None
        self._transitions += 1
        violations += self.monitor.check(seen.snapshot)
        if not seen.snapshot:
            self.stopped = True
        elif self._own_checks:
            violations += self._own_checks(row_of(self.ledger, op, in_drain=False))
        if violations:
            self._note(violations)

    def _follow(self, seen: Observation) -> None:
        ledger = self.ledger
        self._record(seen)
        if ledger.last.sent:
            self.sent.append(ledger.last.sent)
        if type(ledger.last.op) is AddRequest and (call := ledger.last.call):
            name, adds = call.facts.id, self._latest_add
            self.adds[call] = add = adds.get(name) or adds[name.partition(SIBLING)[0]]
            if add.adapter in ledger.adapters:
                self._adapters[call] = ledger.adapters[add.adapter]
        situations.count_after(ledger, self.reached)

    def _record(self, seen: Observation) -> None:
        self.monitor.record(seen)

    def _row(self, op: Op) -> Row | None:
        assert self._rows
        return self._rows(self.ledger, op, self._transitions, self._draining)

    def _note(self, violations: Iterable[Violation], needs_drain: bool = False) -> None:
        if new := self._reported.only_new(violations):
            self._has_failed |= any(violation.spoils_the_run for violation in new)
            self._log(Found(new, needs_drain))
            self.stopped |= self._has_failed and not self._go_on
