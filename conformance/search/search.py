"""Generate and mutate examples for a time, past each finding, and report every distinct one."""

import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from random import Random

from hypothesis.stateful import RuleBasedStateMachine

from conformance.check import invariants
from conformance.check.violations import Signature, Violation
from conformance.drive.setup import Setup
from conformance.drive.topology import devices_for
from conformance.errors import EngineLost, SettingsRefused, StandInFault, StartCrashed
from conformance.extensions import ADDED
from conformance.findings.results import CORE_SITUATIONS, OF_SAMPLING, STARTED_WITH, Finding, Result
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.fatal_calls import Experience
from conformance.run.in_engine_server import Exploring, avoid
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, CRASHES, sighting_of, start_for
from conformance.search import cache_readers, fitting, source
from conformance.search.corpus import Entry
from conformance.search.empty_pool import open_engine
from conformance.search.engines import EngineRota
from conformance.search.examples import GeneratedRun, Mover, generate, generate_ahead
from conformance.search.guide import Guide
from conformance.search.machine import Lifecycle
from conformance.search.steering import NEED_TIGHT_ENGINE, steer
from conformance.trace.model import Settings, Trace
from conformance.trace.ops import Op
from conformance.triage.baseline import Baseline
from conformance.triage.costs import Costs
from conformance.triage.fixtures import compare_fixtures
from conformance.triage.known import Known
from conformance.triage.proofs import Proofs
from conformance.triage.sightings import SightingTriage

# Running requests again alone takes as long as the example, so only some examples do it.
_COMPARE_OUTPUTS_EVERY = 3
_RELOAD_EVERY = 2
# Starting engines comes on top of the search time, up to this. A night has to end.
_FREE_START_SECONDS, _FREE_START_SHARE = 300.0, 0.1
# The baseline may work as much on the examples as the search did, and this much more.
_SPARE_FOR_COSTS = 300.0
_MOST_LOSSES_IN_A_ROW = 3
# After so many examples, what is still missing may be out of reach, and gets fewer of them.
_EAGER_EXAMPLES, _STEER_EVERY = 40, 8


@dataclass(frozen=True)
class Plan:
    model: str
    seconds: float
    seed: int
    pinned: Settings = field(default_factory=dict)
    front: str | None = None
    known: Known = field(default_factory=Known)
    shrink_seconds: float = 60.0
    more_models: tuple[str, ...] = ()
    earlier: tuple[Trace, ...] = ()  # replayed before anything is generated
    transitions: float = inf
    fixtures: tuple[str, ...] = ()  # to compare with a baseline, once the search is over
    corpus: tuple[Trace, ...] = ()  # what earlier runs have kept
    deployed_sizes: Settings | None = None  # with these, only sizes are drawn
    skips_unfit_models: bool = False  # those that cannot have the pinned settings


class Search:
    machine: Callable[[Mover], RuleBasedStateMachine] = Lifecycle

    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        on_progress: Callable[["Search"], None] = lambda _: None,
        baseline: Baseline | None = None,
    ) -> None:
        self.plan = plan
        models = ", ".join(sorted((plan.model, *plan.more_models)))
        self.result = Result(engine.build.version, engine.build.backend, models)
        self.result.reached = self._reached = Counter(dict.fromkeys(CORE_SITUATIONS, 0))
        self.activity = "starting"
        self.examples = 0
        self.replayed = 0
        self.unplayable: tuple[int, ...] = ()
        self.is_over = False
        self._engine, self._baseline = engine, baseline
        self._on_progress = on_progress
        self._triage = SightingTriage(
            engine,
            self.result,
            plan.known,
            plan.pinned,
            plan.shrink_seconds,
            baseline,
            self._report,
            plan.deployed_sizes,
        )
        self._proofs = Proofs(engine, plan.known, baseline, self._triage.note)
        self._costs = baseline and Costs(engine, baseline)
        self._random = Random(plan.seed)
        self._run: GeneratedRun | None = None
        self.from_other_shards: deque[list[Entry]] = deque()
        self.guide: Guide | None = None
        self._name = secrets.token_hex(8)
        self._changed: dict[str, set[int]] = {}
        self._met: set[Signature] = set()
        self._experience = Experience()
        self._is_new_engine = False
        self._proved_on: Setup | None = None
        self._losses = 0
        self._last_trace: Trace | None = None

    def run(self) -> Result:
        plan, engine = self.plan, self._engine
        models = (plan.model, *plan.more_models)
        for_settings, self._for_steering = (Random(self._random.getrandbits(64)) for _ in range(2))
        self.result.notes += engine.notes
        self._free_seconds = max(_FREE_START_SECONDS, _FREE_START_SHARE * plan.seconds)
        self._restart_clock()
        self._rota = EngineRota(
            engine,
            models,
            plan.front,
            plan.pinned,
            for_settings,
            plan.seed,
            self._note_start_crash,
            self._note_refusal,
            plan.deployed_sizes is not None,
            plan.skips_unfit_models,
        )
        for first in self._rota.firsts.values():
            self.result.skipped |= invariants.skipped(first)
            self._add_notes([note for name, note in first.altered if name in plan.pinned])
        if {first.pools for first in self._rota.firsts.values()} == {True}:
            for situation in OF_SAMPLING:
                del self._reached[situation]
        self._add_notes(self._rota.notes)
        # V0's search is of a few settings and short traces, which generating covers.
        if engine.build.has_core_process and not ADDED.machine:
            if self._baseline:
                self._changed = source.changed_lines(engine.build.root, self._baseline.root)
            self.guide = Guide(Random(self._random.getrandbits(64)), plan.corpus, self._changed)
        self._replay_earlier()
        if self._rota.models:
            self.result.seconds = 0.0
            self._restart_clock()
            if ADDED.machine:
                generate(ADDED.machine, self._next_run, self._random)
            else:
                generate_ahead(type(self).machine, self._next_run, self._random)
        if self.guide:
            reached = self.guide.corpus.reached
            self.result.coverage = source.coverage_of(engine.build.root, reached, self._changed)
        if self._baseline:
            self._report("replaying the fixtures on both builds")
            compare_fixtures(engine, self._baseline, plan.fixtures, self.result, self._triage)
        self._triage.judge_sightings(is_last=True)
        has_failed = any(f.is_new and f.fails(strict=False) for f in self.result.findings)
        if self._costs and not (self.is_over or has_failed):
            self._report("comparing costs with the baseline")
            self._compare_costs(self._costs)
        return self.result

    def _compare_costs(self, costs: Costs) -> None:
        if finding := costs.compare(self._reached, self._triage.searched + _SPARE_FOR_COSTS):
            finding.first_seen_s = self.result.seconds
            finding.known_as = self.plan.known.accepted.get(finding.signature)
            self.result.findings.append(finding)
            self._report(f"shrinking a {finding.signature.invariant} finding")
            costs.shrink(finding, self.plan.pinned, self.plan.shrink_seconds)

    def _replay_earlier(self) -> None:
        for trace in self.plan.earlier:
            self._report("replaying what earlier runs found")
            try:
                start_for(self._engine, trace)
                run = GeneratedRun(self._engine)
                run.play(trace.ops)
                if self._costs:
                    self._costs.note(run)
                run.drain()
                self._note_sightings(run, is_urgent=True)
            except CRASHES as crash:
                self._triage.note(sighting_of(crash), self._trace_of(trace.ops))
            except CANNOT_RUN as error:
                if not (isinstance(error, SettingsRefused) and self._note_refusal(error)):
                    why = str(error).partition("\n")[0]
                    self.result.notes.append(f"an earlier trace could not be replayed: {why}")
                    self.unplayable += (self.replayed,)
            self.replayed += 1

    def _next_run(self) -> GeneratedRun | None:
        plan, result = self.plan, self.result
        while True:
            try:
                if self._run:
                    self._conclude(self._run)
                    self._losses, self._run = 0, None
                is_spent = result.seconds >= plan.seconds or result.transitions >= plan.transitions
                if self.is_over or is_spent:
                    return None
                missing = [each for each in CORE_SITUATIONS if self._reached.get(each) == 0]
                self._rota.wants_tight = not NEED_TIGHT_ENGINE.isdisjoint(missing)
                if self._mutate():
                    continue
                self._is_new_engine = self._rota.is_due
                self._rota.start_next()
                self._prove()
                self._run = self._new_example()
                if self._is_new_engine and self.guide:
                    self._run.move(open_engine, self._for_steering.getrandbits(64))
                if self.examples < _EAGER_EXAMPLES or self.examples % _STEER_EVERY == 0:
                    steer(self._run, missing, self._for_steering)
                return self._run
            except (*CRASHES, StandInFault) as lost:
                run, self._run = self._run, None
                self._note_loss(lost, run)

    def _mutate(self) -> bool:
        """Make the next example a mutant, if it is their turn."""
        if not (guide := self.guide):
            return False
        while self.from_other_shards:
            guide.corpus.adopt(self.from_other_shards.popleft())
        if self._rota.is_due and not guide.has_replays_left:
            guide.start_engine(self._rota)
        if guide.is_mutating and not (guide.has_replays_left or guide.corpus.entries):
            guide.is_mutating = False
        if guide.is_mutating:
            self._rota.start_current()
            self._prove()
            self._run = self._new_example()
            self._run.move(fitting.play, guide.next_operations(self._engine.profile))
        return guide.is_mutating

    def _prove(self) -> None:
        if self._engine.setup != self._proved_on:
            self._proved_on = self._engine.setup
            self._proofs.prove(self.result)
            self._rota.start_current()

    def _new_example(self) -> GeneratedRun:
        if not self.guide:
            return GeneratedRun(self._engine)
        # What has changed is followed always, since the report says which of it never ran.
        traces = self.guide.traces_next() or bool(self._changed)
        root, files = self._engine.build.root, tuple(self._changed)
        run = GeneratedRun(self._engine, Exploring(self._name, root, files, traces))
        run.queue(partial(avoid, situations=self._experience.to_avoid))
        return run

    def _learn(self, guide: Guide, run: RemoteRun, trace: Trace) -> None:
        result, corpus = self.result, guide.corpus
        is_repeat = not self._met.isdisjoint(run.sightings)
        self._met.update(run.sightings)
        self._experience.note(run.hazards)
        if is_repeat:
            self._rota.hurry()
        guide.learn(trace, run.found, run.transitions, is_repeat)
        if guide.is_mutating:
            self._reached["transitions in mutated traces"] += run.transitions
        if not result.growth or result.seconds >= 1.02 * result.growth[-1][0] + 0.5:
            result.growth.append((round(result.seconds, 1), len(corpus.reached)))

    def _conclude(self, run: GeneratedRun) -> None:
        self.examples += 1
        if run.fault:
            raise run.fault
        if self.guide:
            run.move(cache_readers.close, self.examples % _RELOAD_EVERY == 1)
        if self._costs:
            self._costs.note(run)
        run.drain(self._is_new_engine or self.examples % _COMPARE_OUTPUTS_EVERY == 0)
        self._is_new_engine = False
        self._last_trace = self._trace_of(tuple(run.ops))
        self._rota.spend(run)
        if self._engine.needs_start:
            # Starting it again would cost as much as one with other settings.
            self._rota.move_on()
        self._count(run)
        self._read_clock()
        if self.guide:
            self._learn(self.guide, run, self._last_trace)
        self._note_sightings(run)
        self._triage.judge_sightings()
        self._report("searching")
        self._restart_clock()

    def _count(self, run: RemoteRun) -> None:
        reached, rota, setup = self._reached, self._rota, self._engine.setup
        reached.update(run.reached)
        reached["engines started"] = rota.started
        for feature, engines in rota.started_with.items():
            reached[f"{STARTED_WITH}{feature}"] = engines
        if rota.refused:
            reached["settings that vLLM refused"] = rota.refused.total()
            self.result.refused = dict(rota.refused)
        if setup.front == "async":
            reached["transitions on the async front"] += run.transitions
        if devices_for(setup.settings) > 1:
            reached["transitions with several workers"] += run.transitions
        self._add_notes(rota.notes + self._engine.notes)
        self.result.transitions += run.transitions

    def _add_notes(self, notes: list[str]) -> None:
        self.result.notes += [note for note in notes if note not in self.result.notes]

    def _note_sightings(self, run: RemoteRun, is_urgent: bool = False) -> None:
        # Triage starts other engines, so every trace is made before any is noted.
        roots = [sighting for sighting in run.sightings.values() if not sighting.follows]
        for sighting, trace in [(each, self._trace_of(each.ops)) for each in roots]:
            self._triage.note(sighting, trace, is_urgent)

    def _note_start_crash(self, crash: StartCrashed) -> None:
        self._read_clock()
        self._triage.note(sighting_of(crash), self._trace_of(()))
        self._restart_clock()

    def _note_refusal(self, refusal: SettingsRefused) -> bool:
        self._read_clock()
        is_finding = self._triage.note_refusal(self._trace_of(()), refusal)
        self._restart_clock()
        return is_finding

    def _note_loss(
        self, lost: EngineLost | StartCrashed | StandInFault, run: RemoteRun | None
    ) -> None:
        """Engines have run here, so one loss is no reason to give up the search."""
        self._rota.move_on()
        self._read_clock()
        trace = self._trace_of(tuple(run.ops) if run else ())
        if isinstance(lost, StandInFault):
            message, _, stack = str(lost).partition("\n")
            signature = Signature("no-crash", "stand-in", message.partition(":")[0])
            self._triage.note_ours(Finding(Violation(signature, message, detail=stack), trace))
        else:
            # An engine that is lost as it is emptied was left so by the example before.
            before = self._last_trace if lost.during == "reset" and not run else None
            self._triage.note(sighting_of(lost), before or trace)
        self._restart_clock()
        self._losses += 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise lost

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
        self._on_progress(self)
