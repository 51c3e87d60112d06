"""What a search covers, and whether what it caught was the planted fault's doing."""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import uv

from conformance.errors import SettingsRefused
from conformance.process.supervisor import supervised
from conformance.run.model_choice import choose_models
from conformance.run.replay import replay
from conformance.search.search import Plan, Search
from tests.faults.catalog import patch_for
from tests.harness import IN_PROCESS, Counted, engine_on
from tests.measure.costs import VERSION

_COVERING = Path(__file__).with_name("covered.py")


class Timed(Search):
    """Starting engines counts toward its time. It keeps each sighting, and judges none."""

    def __init__(self, engine, seconds, seed, baseline=None, **plan):
        first, *more = choose_models(engine.build, ["all"], seed)
        plan = Plan(first, seconds, seed, more_models=tuple(more), **plan)
        super().__init__(engine, plan, baseline=baseline)
        self.met, self._began = [], time.monotonic()

    def _conclude(self, run):
        super()._conclude(run)
        self.is_over = time.monotonic() - self._began >= self.plan.seconds

    def _note_sightings(self, run, is_urgent=False):
        for signature, sighting in run.sightings.items():
            if not sighting.follows:
                when = time.monotonic() - self._began
                self.met.append((when, signature, self._trace_of(sighting.ops)))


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


def coverage(seconds, version=VERSION, backend="sim"):
    return coverage_of(lambda engine: Timed(engine, seconds, 1, **IN_PROCESS), backend, version)


def shows_unchanged(engine, finding):
    engine.patch(patch_for(""))
    with suppress(SettingsRefused):
        return finding.signature in [
            f.signature for f in replay(engine, finding.trace).result.findings
        ]
    return False
