"""Run the machine for a time, past each finding, and report every distinct one."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from random import Random

from hypothesis.stateful import RuleBasedStateMachine

from conformance import invariants
from conformance.engines import EngineLost
from conformance.engines.spread import devices_for
from conformance.engines.supervised import SupervisedEngine
from conformance.extensions import ADDED
from conformance.findings import Result, Signature
from conformance.invariants import no_crash, reach
from conformance.machines.engines import EngineRota
from conformance.machines.examples import GeneratedRun, generate, warm_up
from conformance.machines.lifecycle import Lifecycle
from conformance.machines.shrink import shrink
from conformance.model_choice import choose_model
from conformance.replay import CANNOT_RUN, finding_from, start_for
from conformance.run import Run, Sighting
from conformance.trace.model import Settings, Trace
from conformance.trace.ops import Op

# Running requests again alone takes as long as the example, so only some examples do it.
_COMPARE_OUTPUTS_EVERY = 3
# Starting engines comes on top of the search time, up to this. A night has to end.
_FREE_START_SECONDS, _FREE_START_SHARE = 300.0, 0.1
_MOST_LOSSES_IN_A_ROW = 3


@dataclass(frozen=True)
class Plan:
    model: str
    seconds: float
    seed: int
    pinned: Settings = field(default_factory=dict)
    front: str | None = None
    known: Mapping[Signature, str] = field(default_factory=dict)
    shrink_seconds: float = 60.0
    more_models: tuple[str, ...] = ()
    earlier: tuple[Trace, ...] = ()  # replayed before anything is generated


class Search:
    machine: Callable[[Run], RuleBasedStateMachine] = Lifecycle

    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        on_progress: Callable[["Search"], None] = lambda _: None,
        journal: Callable[[Trace | Op], None] | None = None,
    ) -> None:
        """`journal` is given each example's empty trace, and each operation before it runs."""
        self.plan = plan
        models = ", ".join(sorted((plan.model, *plan.more_models)))
        self.result = Result(engine.build.version, engine.build.backend, models)
        self.result.reached = self._reached = Counter(dict.fromkeys(reach.EXPECTED, 0))
        self.activity = "starting"
        self.examples = 0
        self.replayed = 0
        self.unplayable: tuple[int, ...] = ()
        self.is_over = False
        self._engine = engine
        self._on_progress, self._journal = on_progress, journal
        self._random = Random(plan.seed)
        self._run: GeneratedRun | None = None
        self._losses = 0
        self._last_trace: Trace | None = None

    def run(self) -> Result:
        plan, engine = self.plan, self._engine
        models = (plan.model, *plan.more_models)
        for_settings = Random(self._random.getrandbits(64))
        self._rota = EngineRota(engine, models, plan.front, plan.pinned, for_settings)
        self.result.notes += engine.notes
        for first in self._rota.firsts.values():
            self.result.skipped |= invariants.skipped(first)
            notes = [note for name, note in first.altered if name in plan.pinned]
            self.result.notes += [note for note in notes if note not in self.result.notes]
        self._replay_earlier()
        warm_up()
        self._free_seconds = max(_FREE_START_SECONDS, _FREE_START_SHARE * plan.seconds)
        self._restart_clock()
        generate(ADDED.machine or type(self).machine, self._next_run, self._random)
        return self.result

    def _replay_earlier(self) -> None:
        for stored in self.plan.earlier:
            self._report("replaying what earlier runs found")
            try:
                model, _ = choose_model(self._engine.build, None, stored.model)
                trace = replace(stored, model=model)
                start_for(self._engine, trace)
                run = self._new_run()
                for op in trace.ops:
                    run.apply(op)
                run.drain()
                self._note_sightings(run)
            except CANNOT_RUN as error:
                why = str(error).partition("\n")[0]
                self.result.notes.append(f"an earlier trace could not be replayed: {why}")
                self.unplayable += (self.replayed,)
            self.replayed += 1

    def _next_run(self) -> GeneratedRun | None:
        while True:
            run, self._run = self._run, None
            try:
                if run:
                    self._conclude(run)
                    self._losses, run = 0, None
                if self.is_over or self.result.seconds >= self.plan.seconds:
                    return None
                self._rota.start_next()
                self._run = self._new_run()
                return self._run
            except EngineLost as lost:
                self._note_loss(lost, run)

    def _new_run(self) -> GeneratedRun:
        if self._journal:
            self._journal(self._trace_of(()))
        return GeneratedRun(self._engine, journal=self._journal)

    def _conclude(self, run: Run) -> None:
        self.examples += 1
        run.drain(compare_outputs=self.examples % _COMPARE_OUTPUTS_EVERY == 0)
        self._last_trace = self._trace_of(tuple(run.ops))
        self._rota.spend(run)
        self._reached.update(run.reached)
        self._reached["engines started"] = self._rota.started
        if self._rota.refused:
            self._reached["settings that vLLM refused"] = self._rota.refused
        setup = self._engine.setup
        if setup.front == "async":
            self._reached["transitions on the async front"] += run.transitions
        if devices_for(setup.settings) > 1:
            self._reached["transitions with several workers"] += run.transitions
        self.result.notes += [note for note in self._rota.notes if note not in self.result.notes]
        self.result.transitions += run.transitions
        self._read_clock()
        self._note_sightings(run)
        self._report("searching")
        self._restart_clock()

    def _note_sightings(self, run: Run) -> None:
        # Shrinking starts other engines, so every trace is made before any is shrunk.
        roots = [sighting for sighting in run.sightings.values() if not sighting.follows]
        for sighting, trace in [(each, self._trace_of(each.ops)) for each in roots]:
            self._note(sighting, trace)

    def _note_loss(self, lost: EngineLost, run: Run | None) -> None:
        """Engines have run here, so one loss is no reason to give up the search."""
        self._losses += 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise lost
        self._rota.move_on()
        if violation := no_crash.between_transitions(lost.during, lost.failure):
            # An engine that is lost as it is emptied was left so by the example before.
            ops = tuple(run.ops) if run else ()
            before = self._last_trace if lost.during == "reset" and not run else None
            self._note(Sighting(violation), before or self._trace_of(ops), can_replay=False)
        else:
            self._reached["engines that failed to start"] += 1

    def _note(self, sighting: Sighting, trace: Trace, can_replay: bool = True) -> None:
        signature = sighting.violation.signature
        for finding in self.result.findings:
            if finding.signature == signature:
                finding.count += sighting.count
                if finding.known_as and len(trace.ops) < len(finding.trace.ops):
                    finding.trace, finding.violation = trace, sighting.violation
                return
        finding = finding_from(sighting, trace)
        finding.known_as = self.plan.known.get(signature)
        finding.first_seen_s = self.result.seconds
        self.result.findings.append(finding)
        if can_replay and not finding.known_as:
            self._report(f"shrinking a {signature.invariant} finding")
            for loss in shrink(self._engine, finding, self.plan.pinned, self.plan.shrink_seconds):
                self._note(*loss, can_replay=False)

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
