"""Run the machine as a plain Hypothesis test, which first retries earlier failures."""

import hypothesis
import pytest

from conformance import api
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.search.native import Excuses
from conformance.suite.options import Options
from conformance.triage.baseline import Baseline
from conformance.triage.known import Known


class TestMachine(api.TestCase):
    engines = 1
    settings = hypothesis.settings(api.TestCase.settings, max_examples=15)

    @pytest.fixture(autouse=True)
    def _suites_engine(
        self, engine: SupervisedEngine, options: Options, known: Known, baseline: Baseline | None
    ) -> None:
        self.seed = options.seed
        self._given = engine, options.model, options.pinned, Excuses(engine, known, baseline)

    def runTest(self) -> None:
        self._run_on(*self._given)
