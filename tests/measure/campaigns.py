"""Each row is one run of `fuzz --workers=1` with the flags shown. The runs shared the cores with
other work, so their transitions are no measure of speed. The trace of each finding that a run
called new is replayed, and listed under the fixture that now covers it.
"""

import json
import tempfile

from conformance.invariants.reach import EXPECTED
from tests.harness import command, command_json
from tests.measure import tables

_SIM = "--vllm=0.35.0 --backend=sim"
_ASYNC = "--front=async --engine=tensor_parallel_size=1"
_EVERY_PRESET = "--model=jamba,mamba,mamba2,nemotron-h"
RUNS = {
    "hour": f"{_SIM} --time=1h --seed=51",
    "sim": f"--vllm=0.34.0 --backend=sim {_EVERY_PRESET} --time=30m --seed=52",
    "async": f"{_SIM} {_ASYNC} --time=10m --seed=61",
    "tensor": f"{_SIM} --engine=tensor_parallel_size=2 --time=10m --seed=62",
    "pipeline": f"{_SIM} --engine=pipeline_parallel_size=2 --time=10m --seed=63",
    "cpu-async": "--vllm=0.34.0 --backend=cpu --model=jamba --front=async --time=10m --seed=64",
}


def arguments(name):
    return ("fuzz", "--workers=1", *RUNS[name].split(), f"--out={tables.PARTS / name}")


def result_of(name):
    path = tables.PARTS / name / "result.json"
    if not tables.is_kept(path) or json.loads(path.read_text())["problem"]:
        done = command(*arguments(name), timeout=7200)
        assert done.returncode in (0, 1), done.stderr
    return json.loads(path.read_text())


def covering(result, traces):
    if not traces:
        return "none"
    flags = [f"--vllm={result['vllm']}", f"--backend={result['backend']}"]
    replays = command_json("replay", *traces, *flags)[1]["replays"]
    errors = ([f for f in each["findings"] if f["severity"] == "error"] for each in replays)
    return ", ".join((found and found[0]["known_as"]) or "**no fixture**" for found in errors)


def plain(seed):
    """The exit status of `fuzz` with nothing but a release and a seed, and what it counted."""
    with tempfile.TemporaryDirectory() as folder:
        status, result = command_json("fuzz", "--vllm=0.35.0", f"--seed={seed}", cwd=folder)
    new = [finding["cause"] for finding in result["findings"] if not finding["known"]]
    return status, f"{result['transitions']:,}", len(result["findings"]) - len(new), new


def main():
    summary, reach = [], []
    for name, flags in RUNS.items():
        result = result_of(name)
        new = [finding["trace"] for finding in result["findings"] if not finding["known"]]
        counts = [f"{result['transitions']:,}", len(result["findings"]) - len(new)]
        summary.append([name, f"`{flags}`", *counts, covering(result, new)])
        reach.append([name, *(result["reached"][situation] for situation in EXPECTED)])
    plain_rows = []
    for seed in range(1, 11):
        *counts, new = tables.part(f"plain-{seed}", plain, seed)
        plain_rows.append([seed, *counts, ", ".join(new) or "none"])
    tables.write(
        "campaigns",
        "Long searches",
        __doc__,
        tables.table(["run", "flags", "transitions", "known", "new"], summary),
        "## Plain `fuzz --vllm 0.35.0`, which takes the `cpu` backend",
        tables.table(["seed", "exit status", "transitions", "known", "new"], plain_rows),
        "## How often each situation was reached",
        tables.table(["run", *EXPECTED], reach),
    )


if __name__ == "__main__":
    main()
