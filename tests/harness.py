"""What the tests and the measurements share: engines, and searches that stop at their quarry."""

import json
import os
import subprocess
import sys
from math import inf

import pytest

from conformance.process.supervisor.supervised import PATCH_VARIABLE, SupervisedEngine, Target
from conformance.releases import catalog, environments
from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.triage.known import known_for
from conformance.triage.shrink import shrink
from tests import beside

COMMAND = [sys.executable, "-m", "conformance"]
# The releases that we keep free of unexplained findings. CI has the first, and each night all.
NEWEST, *BEFORE_NEWEST = catalog.VERSIONS[:-4:-1]

# For a search that is to stay in one process.
IN_PROCESS = {"front": "sync", "pinned": {"tensor_parallel_size": 1}}


def python_of(version):
    return environments.ensure(catalog.release_for(version), print).python


def engine_on(version, backend, **target):
    return SupervisedEngine(Target(backend, python_of(version), **target))


known_on = known_for


def let_import_tests(engine):
    """So that its engine server can run what `tests.beside` has."""
    if vars(engine).get("server_with_tests") != engine._child.server_pid:
        engine._call("patch", beside.__file__)
        engine.server_with_tests = engine._child.server_pid


def visit(engine, function, *arguments):
    """Run one of those functions on the emptied engine."""
    engine.reset()
    let_import_tests(engine)
    return engine.visit(lambda _: None, None, function, *arguments)


def hunt(engine, model, seed, transitions, quarry, *, shrinks=True, **plan):
    """Search as `fuzz` does, until each test in `quarry` holds for a new finding.

    Only those findings are shrunk, which changes neither the operations nor the search time.
    The budget is in transitions.
    """
    caught = {}

    def check(search):
        for name, is_it in quarry.items():
            for finding in search.result.findings:
                if finding.is_new and is_it(finding):
                    caught.setdefault(name, finding)
        search.is_over = len(caught) == len(quarry)

    plan = Plan(model, inf, seed, transitions=transitions, shrink_seconds=0, **plan)
    Search(engine, plan, check).run()
    for finding in caught.values() if shrinks else ():
        shrink(engine, finding, plan.pinned, Plan.shrink_seconds)
    return caught


class Counted(Search):
    """Stops after a number of examples, so that a slow machine tests as much as a fast one."""

    def __init__(self, engine, plan, examples, at_most=0, wanted=None):
        """Up to `at_most`, it goes on while any of `wanted` was never reached.

        By default that is all that it has tried.
        """
        self.operations = []

        def check(_):
            reached = self.result.reached
            has_all = all(reached[each] for each in (reached if wanted is None else wanted))
            limit = examples if has_all else max(examples, at_most)
            self.is_over = self.examples >= limit

        super().__init__(engine, plan, check)

    def _conclude(self, run):
        run.call()
        self.operations.append((self._engine.setup, tuple(run.ops)))
        super()._conclude(run)


def command(*arguments, patch=None, cwd=None, env=None, timeout=1800):
    environment = {**os.environ, **({PATCH_VARIABLE: patch} if patch else {}), **(env or {})}
    words = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        words, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def as_json(done):
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def command_json(*arguments, **options):
    return as_json(command(*arguments, "--json", **options))


def nightly(*values):
    """A case of `parametrize` that the default run leaves out."""
    return pytest.param(*values, marks=pytest.mark.nightly)
