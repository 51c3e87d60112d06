"""Each row is one run of `fuzz --json` with the flags shown and nothing pinned. The runs shared
the cores with each other, so their transitions are no measure of speed. "New" counts signatures
that match no shipped fixture on that release. Given files of JSON results, this reports those and
runs nothing.
"""

import json
import sys
from pathlib import Path

from conformance.findings import Signature
from conformance.invariants.reach import EXPECTED
from tests.harness import command_json, known_on
from tests.measure import tables

RUNS = (
    ("0.5.3", "jamba", "cpu", "10m", 43),
    ("0.7.3", "jamba", "cpu", "10m", 41),
    ("0.10.2", "jamba", "cpu", "10m", 42),
    ("0.34.0", "jamba", "cpu", "10m", 31),
    ("0.34.0", "mamba", "cpu", "10m", 33),
    ("0.35.0", "mamba2", "cpu", "10m", 34),
    ("0.35.0", "nemotron-h", "cpu", "10m", 32),
    ("0.34.0", "jamba", "sim", "30m", 52),
    ("0.35.0", "nemotron-h", "sim", "30m", 51),
)
_FLAGS = ("--vllm", "--model", "--backend", "--time", "--seed")


def results():
    if sys.argv[1:]:
        return [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    flags = ([f"{flag}={value}" for flag, value in zip(_FLAGS, run, strict=True)] for run in RUNS)
    return [command_json("fuzz", *each)[1] for each in flags]


def main():
    summary, reach = [], []
    for result in results():
        run = [result["vllm"], result["model"], result["backend"]]
        found = {Signature(f["invariant"], f["kind"], f["cause"]) for f in result["findings"]}
        new = found - set(known_on(result["vllm"]))
        size = [f"{result['seconds'] / 60:.0f}m", result["seed"], f"{result['transitions']:,}"]
        summary.append([*run, *size, len(found) - len(new), len(new)])
        reach.append([*run, *(result["reached"][situation] for situation in EXPECTED)])
    header = [*(f"`{flag}`" for flag in _FLAGS), "transitions", "known", "new"]
    tables.write(
        "campaigns",
        "Long searches",
        __doc__,
        tables.table(header, summary),
        "## How often each situation was reached",
        tables.table(["release", "model", "backend", *EXPECTED], reach),
    )


if __name__ == "__main__":
    main()
