"""Generate one example after another, on one engine after another, until the budget is spent."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from random import Random
from typing import Self

from hypothesis.stateful import RuleBasedStateMachine

from conformance.check import invariants
from conformance.check.violations import Signature
from conformance.drive.topology import devices_for, is_spread
from conformance.errors import EngineLost, SettingsRefused, StandInFault, StartCrashed
from conformance.extensions import ADDED
from conformance.findings.results import CORE_SITUATIONS, OF_SAMPLING, STARTED_WITH, Result
from conformance.observation.profile import Feature
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server
from conformance.run.experiments import Suspicions
from conformance.run.fatal_calls import Experience
from conformance.run.line_tracer import Line
from conformance.run.remote import RemoteRun
from conformance.run.replay import CRASHES
from conformance.search import cache_readers, features, source, together, traffic, waves
from conformance.search.client import Client
from conformance.search.combinations import Combinations
from conformance.search.empty_pool import open_engine
from conformance.search.engines import EngineRota, fronts_to_draw
from conformance.search.examples import GeneratedRun, Mover, generate, generate_ahead
from conformance.search.focus import Focus, draw_params
from conformance.search.machine import Lifecycle
from conformance.search.plan import Plan
from conformance.search.served import Server, draw_sendings
from conformance.search.steering import NEED_TIGHT_ENGINE, steer
from conformance.trace.model import FRONTS, Trace
from conformance.trace.ops import Op, ShutDown
from conformance.triage.baseline import Baseline

_RELOAD_EVERY = 2
# Starting engines comes on top of the search time, up to this. A night has to end.
_FREE_START_SECONDS, _FREE_START_SHARE = 300.0, 0.1
_MOST_LOSSES_IN_A_ROW = 3
# After so many examples, what is still missing may be out of reach, and gets fewer of them.
_EAGER_EXAMPLES, _STEER_EVERY = 40, 8
# Following every line makes an example several times slower.
_TRACE_EVERY = 96
# How many features an example aims at. A costly engine is rare, so its examples take all they can.
_AIMS, _AIMS_IF_COSTLY = (0, 2, 3, 4), 9
_WITH_PARAMS = 0.25
_SENDINGS = (0, 4, *[traffic.REQUESTS] * 4)  # ways to send a request over HTTP, in one example
_SHUTS_DOWN_EVERY = 40
_CORPUS_SHARE = 0.5  # of the budget, at most


class ExampleLoop(ABC):
    machine: Callable[[Mover], RuleBasedStateMachine] = Lifecycle

    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        on_progress: Callable[[Self], None] = lambda _: None,
        baseline: Baseline | None = None,
    ) -> None:
        self.plan = plan
        models = ", ".join(sorted((plan.model, *plan.more_models)))
        self.result = Result(engine.build.version, engine.build.backend, models)
        self.result.reached = self._reached = Counter(dict.fromkeys(CORE_SITUATIONS, 0))
        self.activity = "starting"
        self.examples = self.replayed = 0
        self.unplayable: tuple[int, ...] = ()
        self.is_over = False
        self._engine, self._baseline = engine, baseline
        self._on_progress = partial(on_progress, self)
        self._random = Random(plan.seed)
        self._run: GeneratedRun | None = None
        # V0's search is of a few settings and short traces, and a plugin's machine is its own.
        self._is_guided = engine.build.has_core_process and not ADDED.machine
        self._name = secrets.token_hex(8)
        self._changed = source.Changes()
        self._lines: set[Line] = set()
        self._met: set[Signature] = set()
        self._experience, self._suspicions = Experience(), Suspicions()
        self._corpus = list(reversed(plan.corpus))
        self._is_new_engine = False
        self._losses = 0
        self._last_trace: Trace | None = None

    @abstractmethod
    def _replay_earlier(self, trace: Trace) -> bool:
        """Whether it could run."""

    @abstractmethod
    def _experiments(self) -> Collection[str]:
        """Those that follow the example that is now ending."""

    @abstractmethod
    def _note_example(self, run: RemoteRun, trace: Trace) -> None:
        """This may start other engines, as may each of those below."""

    @abstractmethod
    def _note_crash(self, crash: EngineLost | StartCrashed | StandInFault, trace: Trace) -> None:
        """One that was in no transition."""

    @abstractmethod
    def _note_refusal(self, refusal: SettingsRefused, trace: Trace) -> bool:
        """Whether it is reported."""

    @abstractmethod
    def _finish(self) -> None: ...

    def _before_example(self) -> None:  # noqa: B027
        """Its engine has started."""

    def run(self) -> Result:
        plan, engine = self.plan, self._engine
        for_settings, self._for_steering = (Random(self._random.getrandbits(64)) for _ in range(2))
        self._combinations = Combinations(self._for_steering, self.result.together)
        self.result.notes += engine.notes
        self._free_seconds = max(_FREE_START_SECONDS, _FREE_START_SHARE * plan.seconds)
        if self._baseline and self._is_guided:
            self._changed = source.changes(engine.build.root, self._baseline.root)
        fronts = fronts_to_draw(engine.build, self._baseline.fronts if self._baseline else FRONTS)
        self._restart_clock()
        self._rota = EngineRota(
            engine,
            plan,
            fronts,
            for_settings,
            self._combinations,
            self._changed.words,
            partial(self._off_the_clock, self._note_crash),
            partial(self._off_the_clock, self._note_refusal),
        )
        for first in self._rota.firsts.values():
            self.result.skipped |= invariants.skipped(first)
            self._add_notes([note for name, note in first.altered if name in plan.pinned])
        if {first.pools for first in self._rota.firsts.values()} == {True}:
            for situation in OF_SAMPLING:
                del self._reached[situation]
        self._add_notes(self._rota.notes)
        for trace in plan.earlier:
            self._report("replaying what earlier runs found")
            self.unplayable += () if self._replay_earlier(trace) else (self.replayed,)
            self.replayed += 1
        if self._rota.models:
            self.result.seconds = 0.0
            self._restart_clock()
            if ADDED.machine:
                generate(ADDED.machine, self._next_run, self._random)
            else:
                generate_ahead(type(self).machine, self._next_run, self._random)
        if self._is_guided:
            lines, changed = self._lines, self._changed.lines
            self.result.coverage = source.coverage_of(engine.build.root, lines, changed)
        self._finish()
        return self.result

    def _has_spent(self, share: float) -> bool:
        plan, result = self.plan, self.result
        return (
            result.seconds >= share * plan.seconds or result.transitions >= share * plan.transitions
        )

    def _next_run(self) -> GeneratedRun | None:
        while True:
            try:
                if self._run:
                    self._conclude(self._run)
                    self._losses, self._run = 0, None
                if self.is_over or self._has_spent(1):
                    return None
                if self._corpus and not self._has_spent(_CORPUS_SHARE):
                    self._run = self._replaying(self._corpus.pop())
                    continue
                missing = [each for each in CORE_SITUATIONS if self._reached.get(each) == 0]
                self._rota.wants_tight = not NEED_TIGHT_ENGINE.isdisjoint(missing)
                self._is_new_engine = self._rota.is_due
                self._rota.start_next()
                if Feature.HTTP in self._engine.profile.features and self._is_guided:
                    self._engine.document()
                    self._rota.start_current()
                self._before_example()
                self._run = run = self._new_example()
                if self._engine.profile.ranks > 1:
                    run.move(waves.race, self._for_steering.getrandbits(64))
                elif self._is_new_engine and self._is_guided:
                    run.move(open_engine, self._for_steering.getrandbits(64))
                if self.examples < _EAGER_EXAMPLES or self.examples % _STEER_EVERY == 0:
                    steer(run, missing, self._for_steering)
                if self._is_guided:
                    run.move(together.set_focus, focus := self._next_focus())
                    has_waves = len(focus.sendings) == traffic.REQUESTS
                    run.move(traffic.send_waves if has_waves else together.bring_together)
                return run
            except (*CRASHES, StandInFault) as lost:
                lost_run, self._run = self._run, None
                self._note_loss(lost, lost_run)

    def _replaying(self, trace: Trace) -> GeneratedRun | None:
        if not self._rota.start_like(trace):
            return None
        (run := self._new_example()).queue(partial(in_engine_server.play_if_able, ops=trace.ops))
        self._reached["traces of the corpus replayed"] += 1
        return run

    def _next_focus(self) -> Focus:
        random, engine, plain = self._for_steering, self._engine, self._engine.build.plain
        switched_on = features.switched_on(engine.profile)
        given = [name for name in switched_on if not features.FEATURES[name].situations]
        size = _AIMS_IF_COSTLY if is_spread(engine.setup, engine.build) else random.choice(_AIMS)
        aim = self._combinations.choose(given, switched_on, max(size, self._rota.aimed_at))
        self._combinations.note_aim(aim)
        fields, words = (
            plain.pooling if engine.profile.pools else plain.sampling,
            self._changed.words,
        )
        has_params = random.random() < (
            _WITH_PARAMS if words.isdisjoint(fields) else 3 * _WITH_PARAMS
        )
        params = [draw_params(random, fields, words) for _ in range(2 * has_params)]
        sendings = []
        if Feature.HTTP in engine.profile.features and engine.profile.model_has_tokenizer:
            count, server = random.choice(_SENDINGS), Server(engine.profile, engine.setup.settings)
            sendings = draw_sendings(random, engine.document(), server, words, count)
        return Focus(tuple(aim[len(given) :]), params, Random(random.getrandbits(64)), sendings)

    def _new_example(self) -> GeneratedRun:
        if not self._is_guided:
            return GeneratedRun(self._engine)
        # What has changed is followed always, since the report says which of it never ran.
        traces_all, changed = self.examples % _TRACE_EVERY == _TRACE_EVERY // 8, self._changed.lines
        tracing = in_engine_server.Tracing(
            self._name, self._engine.build.root, changed, not traces_all
        )
        run = GeneratedRun(self._engine, tracing if traces_all or changed else None)
        run.queue(partial(in_engine_server.avoid, situations=self._experience.to_avoid))
        return run

    def _conclude(self, run: GeneratedRun) -> None:
        self.examples += 1
        if run.fault:
            raise run.fault
        if Feature.HTTP in run.profile.features and self.examples % _SHUTS_DOWN_EVERY == 0:
            run.move(Client.do, ShutDown())
        if self._is_guided:
            run.move(cache_readers.close, self.examples % _RELOAD_EVERY == 1)
        run.drain(self._experiments(), self._suspicions.is_due)
        self._is_new_engine = False
        self._last_trace = self._trace_of(tuple(run.ops))
        self._rota.spend(run)
        if self._engine.needs_start:
            # Starting it again would cost as much as one with other settings.
            self._rota.move_on()
        self._count(run)
        if self._is_guided:
            self._learn(run)
        self._read_clock()
        self._note_example(run, self._last_trace)
        self._report("searching")
        self._restart_clock()

    def _learn(self, run: RemoteRun) -> None:
        result = self.result
        if not self._met.isdisjoint(run.sightings):
            self._rota.hurry()
        self._met.update(run.sightings)
        self._experience.note(run.hazards)
        self._lines.update(run.lines)
        self._combinations.note(features.at_work(run.profile, run.reached))
        result.combinations = self._combinations.shares
        if not result.growth or result.seconds >= 1.02 * result.growth[-1][0] + 0.5:
            result.growth.append(
                (round(result.seconds, 1), len(self._lines) + len(result.together))
            )

    def _count(self, run: RemoteRun) -> None:
        reached, rota, setup = self._reached, self._rota, self._engine.setup
        reached.update(run.reached)
        reached["engines started"] = rota.started
        for feature, engines in rota.started_with.items():
            reached[f"{STARTED_WITH}{feature}"] = engines
        if rota.refused:
            reached["settings that vLLM refused"] = rota.refused.total()
            self.result.refused = dict(rota.refused)
        if setup.front != "sync":
            reached[f"transitions on the {setup.front} front"] += run.transitions
        if devices_for(setup.settings) > 1:
            reached["transitions with several workers"] += run.transitions
        self._add_notes(rota.notes + self._engine.notes)
        self.result.transitions += run.transitions

    def _add_notes(self, notes: list[str]) -> None:
        self.result.notes += [note for note in notes if note not in self.result.notes]

    def _note_loss(
        self, lost: EngineLost | StartCrashed | StandInFault, run: RemoteRun | None
    ) -> None:
        self._rota.move_on()
        self._read_clock()
        trace = self._trace_of(tuple(run.ops) if run else ())
        # An engine that is lost as it is emptied was left so by the example before.
        is_in_reset = not (run or isinstance(lost, StandInFault)) and lost.during == "reset"
        self._note_crash(lost, (is_in_reset and self._last_trace) or trace)
        self._restart_clock()
        self._losses += 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise lost

    def _off_the_clock(self, note: Callable[..., object], error: Exception) -> bool:
        self._read_clock()
        is_reported = note(error, self._trace_of(()))
        self._restart_clock()
        return bool(is_reported)

    def _trace_of(self, ops: tuple[Op, ...]) -> Trace:
        setup = self._engine.setup
        return Trace(ops, setup.settings, setup.model, setup.front)

    def _read_clock(self) -> None:
        free = min(self._engine.startup_seconds - self._startup_before, self._free_seconds)
        self._free_seconds -= free
        self.result.seconds += time.monotonic() - self._since - free

    def _restart_clock(self) -> None:
        self._since, self._startup_before = time.monotonic(), self._engine.startup_seconds

    def _report(self, activity: str) -> None:
        self.activity = activity
        self._on_progress()
