"""Which engine serves the next example."""

from conformance.engines import SettingsRefused
from conformance.engines.supervised import SupervisedEngine
from conformance.machines.guide import Guide
from conformance.machines.settings import draw_settings, first_settings
from conformance.observation import Profile, Setup
from conformance.run import Run
from conformance.trace.model import Settings

# Steps that an engine serves: enough for its start to be a small share of the time.
_STEPS_PER_ENGINE = {"sim": 900, "cpu": 250, "gpu": 4000}
# Where starts are cheap the first engines serve fewer, so that a short search meets many.
_STEPS_MORE_EACH_TIME = {"sim": 50, "cpu": 250, "gpu": 4000}
_DRAWS = 40


class EngineRota:
    def __init__(
        self,
        engine: SupervisedEngine,
        models: tuple[str, ...],
        fronts: tuple[str, ...],
        pinned: Settings,
        guide: Guide,
    ) -> None:
        self.started = 1
        self.refused = 0
        self.firsts: dict[str, Profile] = {}
        self._engine, self._fronts, self._pinned, self._guide = engine, fronts, pinned, guide
        self._models = models
        for model in reversed(models):
            self._start_first(model)
        self._current = self._fallback = engine.setup
        # The first engine is roomy, and there to be measured. One example is its share.
        self._steps_left = 1.0

    def spend(self, run: Run) -> None:
        # With no model to run, an add costs as much as a step.
        steps = run.transitions if self._engine.build.backend == "sim" else run.steps
        self._steps_left -= max(steps, 1) * self._guide.close(run)

    def move_on(self) -> None:
        self._steps_left = 0

    def start_next(self) -> None:
        if self._steps_left <= 0:
            self._current, backend = self._drawn(), self._engine.build.backend
            ramp = self.started * _STEPS_MORE_EACH_TIME[backend]
            self._steps_left = min(ramp, _STEPS_PER_ENGINE[backend])
            self.started += 1
        self._engine.start(self._current)

    def _start_first(self, model: str) -> None:
        engine, fronts, pinned = self._engine, self._fronts, self._pinned
        try:
            engine.start(Setup(model, fronts[0], {**first_settings(engine.build), **pinned}))
        except SettingsRefused:
            engine.start(Setup(model, fronts[0], pinned))
        # A front that cannot start at all must be an error, and not pass for an unlucky draw.
        for front in fronts[1:]:
            engine.start(engine.setup._replace(front=front))
        self.firsts[model] = engine.profile

    def _drawn(self) -> Setup:
        model, random = self._models[self.started % len(self._models)], self._guide.random
        for _ in range(_DRAWS):
            settings = draw_settings(random, self._engine.build, self.firsts[model], self._pinned)
            setup = Setup(model, random.choice(self._fronts), settings)
            try:
                self._engine.start(setup)
            except SettingsRefused:
                self.refused += 1
            else:
                return setup
        return self._fallback
