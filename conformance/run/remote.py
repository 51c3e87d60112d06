"""A run in the engine server, from its first operation to the experiments that follow its drain."""

from collections.abc import Collection
from functools import partial

from conformance.extensions import ADDED
from conformance.run.experiments import AGAIN, ALONE, EXPERIMENTS, PLAIN_ANSWERS, Experiments, IsDue
from conformance.run.handle import Handle
from conformance.run.run import Run


class RemoteRun(Handle):
    def drain(
        self,
        experiments: Collection[str] = EXPERIMENTS,
        is_due: IsDue = bool,
    ) -> None:
        """`experiments` names their invariants. `is_due` says whether what is left merits one."""
        for violation in ADDED.check_machine(self) if ADDED.check_machine else ():
            self.fail(violation)
        compares = ALONE in experiments or PLAIN_ANSWERS in experiments
        found = self.call(partial(Run.drain, compares=compares, counts=AGAIN in experiments))
        self._is_gone = True
        if found:
            Experiments(self._engine, self, found).make(experiments, is_due)
