"""Mechanical faults, drawn from a seed: which of them a search catches, and vLLM's own tests."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import uv

from conformance.errors import EngineLost, SettingsRefused
from conformance.process.supervisor.environment import for_vllm
from conformance.process.wire import TREE_VARIABLE
from conformance.run.model_choice import choose_models
from conformance.search.search import Plan, Search
from conformance.trace.write import dumps
from conformance.triage.baseline import Baseline
from conformance.triage.costs import CHEAPER, COMPARED, COSTLIER
from tests.faults import mutants
from tests.faults.catalog import patch_for
from tests.harness import IN_PROCESS, engine_on, known_on, python_of
from tests.measure import catches, tables

VERSION, SEED, LIMIT = "0.35.0", 1, 60
_TUNED_ON = Path(__file__).with_name("tuned_on.txt").read_text().splitlines()
_SECONDS_TO_FIND_LINES = {"sim": 120, "cpu": 30}


def executed_lines():
    """The model runner's on `cpu`, and all others on `sim`."""
    return {
        str(Path(path).absolute()): file["executed_lines"]
        for backend, seconds in _SECONDS_TO_FIND_LINES.items()
        for path, file in catches.coverage(seconds, VERSION, backend)[1].items()
        if ("/worker/" in path) == (backend == "cpu")
    }


def drawn(executed, count, seed):
    names = (mutant.name for mutant in mutants.draw(executed, count + len(_TUNED_ON), seed))
    return [name for name in names if name not in _TUNED_ON][:count]


def by_their_tests(names, source, tree=""):
    """`source` is vLLM's source distribution, unpacked."""
    python = python_of(VERSION)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(source, "tests"), Path(folder, "tests"))
        install = ["pip", "install", "-q", "--python", python, "--target", "site", "pytest"]
        subprocess.run([uv.find_uv_bin(), *install], cwd=folder, check=True)
        words = [python, Path(__file__).with_name("their_tests.py"), *names]
        environment = for_vllm(os.environ) | {TREE_VARIABLE: str(tree)}
        subprocess.run(words, cwd=folder, env=environment, check=True)
        return json.loads(Path(folder, "result.json").read_text())


def race(names):
    """For each fault, the seconds to a first new finding and its invariant, or None."""
    engines = {}
    with ExitStack() as stack:

        def race_one(name):
            backend = "cpu" if " v1.worker" in name else "sim"
            if backend not in engines:
                engines[backend] = stack.enter_context(engine_on(VERSION, backend, hang_seconds=5))
            return _first_finding(engines[backend], name, known_on(VERSION))

        return {name: tables.part(name, race_one, name) for name in names}


def costs(names):
    """For each fault, the examples that were compared, costlier and cheaper, and any finding."""
    with (
        engine_on(VERSION, "sim", hang_seconds=5) as engine,
        Baseline(engine.target, engine) as baseline,
    ):
        return {n: tables.part(f"costs of {n}", _costs, engine, baseline, n) for n in names}


def _costs(engine, baseline, name):
    engine.patch(patch_for(name))
    search = catches.Timed(engine, LIMIT // 2, SEED, baseline, shrink_seconds=0, **IN_PROCESS)
    # It ends by its clock, and so would take itself for stopped.
    try:
        result = search.run()
    except SettingsRefused:
        return 0, 0, 0, None
    search._compare_costs(search._costs)
    counts = [result.reached[each] for each in (COMPARED, COSTLIER, CHEAPER)]
    return *counts, next((finding.signature.cause for finding in result.findings), None)


def _first_finding(engine, name, known):
    engine.patch(patch_for(name))
    engine.discard()
    began, new = time.monotonic(), []

    def check(search):
        seconds = time.monotonic() - began
        if not search.is_over and (found := [f for f in search.result.findings if f.is_new]):
            new.append((min(seconds, LIMIT), found[0]))
        search.is_over |= search.activity == "searching" and (bool(new) or seconds >= LIMIT)

    first, *more = choose_models(engine.build, ["all"], SEED)
    search = Search(
        engine,
        Plan(first, LIMIT, SEED, known=known, shrink_seconds=0, more_models=tuple(more)),
        check,
    )
    with suppress(EngineLost, SettingsRefused):
        # It gives up after some hangs in a row, which are findings by then. A refusal is none.
        search.run()
    # The last sightings of known bugs are judged once the search is over.
    new += [(LIMIT, finding) for finding in search.result.findings if finding.is_new]
    if not new:
        return None
    seconds, finding = new[0]
    if catches.shows_unchanged(engine, finding):
        print(f"{finding.signature} shows with no fault:\n{dumps(finding.trace)}")
        accepted = {**known.accepted, finding.signature: "not this fault's"}
        return _first_finding(engine, name, replace(known, accepted=accepted))
    return seconds, finding.signature.invariant
