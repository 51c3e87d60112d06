"""How much work an experiment may take. It is counted, and not timed, so load changes nothing."""

from conformance.process.supervisor.supervised import SupervisedEngine


class Budget:
    def __init__(self, engine: SupervisedEngine, seconds: float) -> None:
        """As much as an idle core does in about so many seconds, from now."""
        self._effort, self._limit = engine.effort, engine.effort.seconds + seconds

    @property
    def is_spent(self) -> bool:
        return self._effort.seconds >= self._limit
