"""A search to measure ours against. It shares our settings, checks and drain."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from conformance.search.search import Search
from tests.harness import let_import_tests
from tests.measure import uniform_moves


class UniformMachine(RuleBasedStateMachine):
    def __init__(self, run):
        super().__init__()
        self._run = run

    @rule(seed=st.integers(0, 2**32))
    def operate(self, seed):
        self._run.move(uniform_moves.operate, seed)


class Uniform(Search):
    machine = UniformMachine

    def _mutate(self):
        return False

    def _new_run(self, explores=False):
        run = super()._new_run()
        let_import_tests(self._engine)
        return run
