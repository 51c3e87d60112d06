"""Each row is one run of `fuzz --json` with the flags shown and nothing pinned. The runs shared
the cores with other work, so their transitions are no measure of speed. The trace of each finding
that a run called new is replayed, and listed under the fixture that now covers it. Given files of
JSON results, the command reports those and searches no more.
"""

import json
import sys
from pathlib import Path

from conformance.invariants.reach import EXPECTED
from tests.harness import command_json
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


def covering(result, traces):
    if not traces:
        return "none"
    flags = [f"--vllm={result['vllm']}", f"--backend={result['backend']}"]
    replays = command_json("replay", *traces, *flags)[1]["replays"]
    errors = ([f for f in each["findings"] if f["severity"] == "error"] for each in replays)
    return ", ".join((found and found[0]["known_as"]) or "**no fixture**" for found in errors)


def main():
    summary, reach = [], []
    for result in results():
        run = [result["vllm"], result["model"], result["backend"]]
        new = [finding["trace"] for finding in result["findings"] if not finding["known"]]
        size = [f"{result['seconds'] / 60:.0f}m", result["seed"], f"{result['transitions']:,}"]
        summary.append([*run, *size, len(result["findings"]) - len(new), covering(result, new)])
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
