"""How soon each search catches a planted fault, and what a search covers."""

import json
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from pathlib import Path

import uv

from conformance.engines import EngineError, SettingsRefused
from conformance.process.supervisor import supervised
from conformance.run.replay import replay
from conformance.search.search import Plan, Search
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import PRESETS
from conformance.trace.write import dumps
from tests.faults import mutants
from tests.faults.catalog import FAULTS, patch_for
from tests.harness import IN_PROCESS, Counted, engine_on, hunt, known_on
from tests.measure import tables
from tests.measure.costs import MODEL, VERSION
from tests.measure.rivals import Uniform

LIMIT = 60
_COVERING = Path(__file__).with_name("covered.py")
# Drawn once and kept, so that no later search picks its own. Running this file draws anew.
_DRAWN = Path(__file__).with_name("mutants.txt")
MUTANTS = _DRAWN.read_text().splitlines()
SEARCHES = {"ours": Search, "uniform": Uniform}


class Untriaged(Counted):
    """Triage runs a vLLM that is fixed in memory, and then ends the process."""

    def _note_sightings(self, run, is_urgent=False):
        self.operations.clear()


def coverage_of(make_search, backend="sim", version=VERSION):
    # The recorder lives in the engine's process, which must therefore last.
    supervised._ENGINES_PER_SERVER = 10**9
    with engine_on(version, backend) as engine, tempfile.TemporaryDirectory() as folder:
        install = ["pip", "install", "-q", "--python", engine.target.python, "coverage"]
        subprocess.run([uv.find_uv_bin(), *install, "--target", f"{folder}/site"], check=True)
        engine._call("patch", f"{_COVERING}::start_coverage {folder}")
        result = make_search(engine).run()
        engine._call("patch", f"{_COVERING}::stop_coverage {folder}")
        return result.transitions, json.loads(Path(folder, "coverage.json").read_text())["files"]


def coverage(seconds):
    plan = Plan(MODEL, seconds, 1, known=known_on(VERSION), more_models=PRESETS[1:], **IN_PROCESS)
    return coverage_of(partial(Untriaged, plan=plan, examples=inf))


def mechanical_faults():
    """Drawn from the lines that a fixed number of examples run, so they are the same each time."""
    plan = Plan(MODEL, 3600, 1, known=known_on(VERSION), **IN_PROCESS)
    drawn = []
    for backend, examples, count in (("sim", 250, len(FAULTS) - 5), ("cpu", 15, 6)):
        _, files = coverage_of(partial(Untriaged, plan=plan, examples=examples), backend)
        executed = {
            str(Path(path).absolute()): set(file["executed_lines"])
            for path, file in files.items()
            if ("/worker/" in path) == (backend == "cpu")
        }
        drawn += mutants.draw(executed, count, seed=0)
    return [mutant.name for mutant in drawn]


def race(names):
    """For each fault, each search's time to a first new finding and its invariant, or None."""
    outcomes, engines = {}, {}
    with ExitStack() as stack:

        def race_one(name):
            in_runner = FAULTS[name].needs_runner if name in FAULTS else " v1.worker" in name
            backend = "cpu" if in_runner else "sim"
            if backend not in engines:
                engines[backend] = stack.enter_context(engine_on(VERSION, backend, hang_seconds=5))
            return _race(engines[backend], name)

        for name in names:
            outcomes[name] = tables.part(f"race {name}", race_one, name)
    return outcomes


def _race(engine, name):
    outcome = {}
    for label, search_class in SEARCHES.items():
        engine.patch(patch_for(name))
        quarry, known = {name: lambda _: True}, known_on(VERSION)
        try:
            caught = hunt(
                engine,
                MODEL,
                1,
                LIMIT,
                quarry,
                known=known,
                shrinks=False,
                search_class=search_class,
                **IN_PROCESS,
            )
        except EngineError as error:
            caught, outcome["error"] = {}, str(error)
        found = caught.get(name)
        assert not (found and shows_unchanged(engine, found)), (
            f"{found.signature} shows with no fault:\n{dumps(found.trace)}"
        )
        outcome[label] = found and (found.first_seen_s, found.signature.invariant)
        if not outcome["ours"]:
            break
    return outcome


def shows_unchanged(engine, finding):
    engine.patch(patch_for(""))
    with suppress(SettingsRefused):
        return finding.signature in [
            f.signature for f in replay(engine, finding.trace).result.findings
        ]
    return False


def unwritten_state(seeds):
    """Seconds and operations for the open bug that needs the most things to line up."""
    expect = shipped_fixtures()["resume-from-unwritten-state"].expect
    quarry = {"it": lambda finding: finding.signature.matches(expect)}
    with engine_on("0.35.0", "sim") as engine:

        def find(seed):
            found = hunt(engine, "nemotron-h", seed, 300, quarry).get("it")
            return found and (found.first_seen_s, len(found.trace.ops))

        return [tables.part(f"unwritten-{seed}", find, seed) for seed in seeds]


if __name__ == "__main__":
    _DRAWN.write_text("".join(f"{name}\n" for name in mechanical_faults()))
