"""Two faults for each of the four core invariants, planted in memory in vLLM 0.34.0, with `jamba`
on the `cpu` backend. Each is found by the search of `fuzz --seed 1`, stopped at that finding, and
shrunk. Its trace then goes through the `replay` command, each time in new processes: ten times
with the fault, and once without.
"""

import tempfile
from math import inf
from pathlib import Path

from conformance.report import traces
from tests.faults.catalog import FAULTS, patch_for
from tests.harness import command_json, engine_on, hunt, known_on
from tests.measure import tables

VERSION, REPLAYS = "0.34.0", 10
NAMES = (
    "row-never-returned",
    "abort-keeps-blocks",
    "abort-not-reported",
    "empty-step-skipped",
    "row-returned-twice",
    "old-state-freed-twice",
    "unknown-abort-raises",
    "output-for-aborted-raises",
)


def row_for(engine, name, folder):
    invariant = FAULTS[name].invariant
    engine.patch(patch_for(name))
    quarry = {name: lambda finding: finding.signature.invariant == invariant}
    plan = {"known": known_on(VERSION), "seconds": 60}
    if not (finding := hunt(engine, "jamba", 1, inf, quarry, **plan).get(name)):
        return [name, invariant, "not found in 60", "-", "-", "-"]
    traces.save(finding, folder)

    def replayed(patch):
        flags = ["--vllm", VERSION, "--backend", "cpu"]
        status, result = command_json("replay", finding.path, *flags, patch=patch)
        return status, result["replays"][0]["reproduces"]

    failures = sum(replayed(patch_for(name)) == (1, True) for _ in range(REPLAYS))
    without = "passes" if replayed(None) == (0, False) else "FAILS"
    found = [f"{finding.first_seen_s:.1f}", len(finding.trace.ops)]
    return [name, invariant, *found, f"{failures} of {REPLAYS}", without]


def main():
    with engine_on(VERSION, "cpu") as engine, tempfile.TemporaryDirectory() as folder:
        rows = [row_for(engine, name, Path(folder)) for name in NAMES]
    header = ["fault", "named as", "search, s", "operations", "replays that fail", "without it"]
    tables.write("planted", "Planted faults", __doc__, tables.table(header, rows))


if __name__ == "__main__":
    main()
