"""Which engine serves the next example."""

from random import Random

from conformance.engines import SettingsRefused
from conformance.engines.supervised import SupervisedEngine
from conformance.machines.settings import draw_settings, first_settings
from conformance.observation import Setup
from conformance.trace.model import Settings

# Steps that an engine serves: enough for its start to be a small share of the time.
_STEPS_PER_ENGINE = {"sim": 1500, "cpu": 250, "gpu": 4000}
_DRAWS = 40


class EngineRota:
    def __init__(
        self,
        engine: SupervisedEngine,
        model: str,
        fronts: tuple[str, ...],
        pinned: Settings,
        random: Random,
    ) -> None:
        self.started = 1
        self.refused = 0
        self._engine, self._fronts, self._pinned, self._random = engine, fronts, pinned, random
        try:
            engine.start(Setup(model, fronts[0], {**first_settings(engine.build), **pinned}))
        except SettingsRefused:
            engine.start(Setup(model, fronts[0], pinned))
        # A front that cannot start at all must be an error, and not pass for an unlucky draw.
        for front in fronts[1:]:
            engine.start(engine.setup._replace(front=front))
        self.first = engine.profile
        self._current = self._fallback = engine.setup
        # The first engine is roomy, and there to be measured. One example is its share.
        self._steps_left = 1

    def spend(self, steps: int) -> None:
        self._steps_left -= max(steps, 1)

    def start_next(self) -> None:
        if self._steps_left <= 0:
            self._current = self._drawn()
            self._steps_left = _STEPS_PER_ENGINE[self._engine.build.backend]
            self.started += 1
        self._engine.start(self._current)

    def _drawn(self) -> Setup:
        for _ in range(_DRAWS):
            settings = draw_settings(self._random, self._engine.build, self.first, self._pinned)
            setup = Setup(self._fallback.model, self._random.choice(self._fronts), settings)
            try:
                self._engine.start(setup)
            except SettingsRefused:
                self.refused += 1
            else:
                return setup
        return self._fallback
