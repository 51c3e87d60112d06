"""Each row is one run of `fuzz --workers=1` with the flags shown. The runs shared the cores with
other work, and core-minutes are the processor time that each got. The trace of each finding that a
run called new is replayed, and listed under the fixture that now covers it.
"""

import json
import os
import shutil
import tempfile

from conformance.findings.results import CORE_SITUATIONS
from tests.harness import command, command_json
from tests.measure import tables

_NEWEST = "--vllm=0.35.0 --model=mamba2,nemotron-h"
_WITH_JAMBA = "--vllm=0.34.0 --model=jamba,mamba,mamba2,nemotron-h"
_SIM = f"{_NEWEST} --backend=sim"
_HYBRID = "--vllm=0.35.0 --backend=sim"
_OFFLOADING = "--engine=kv_offloading_size=0.00025 --engine=enable_prefix_caching=true"
RUNS = {
    "hour": f"{_SIM} --time=1h --seed=71",
    "sim": f"{_WITH_JAMBA} --backend=sim --time=30m --seed=72",
    "async": f"{_SIM} --front=async --engine=tensor_parallel_size=1 --time=10m --seed=73",
    "tensor": f"{_SIM} --engine=tensor_parallel_size=2 --time=10m --seed=74",
    "pipeline": f"{_HYBRID} --engine=pipeline_parallel_size=2 --time=10m --seed=75",
    "offloading": f"{_SIM} {_OFFLOADING} --time=20m --seed=79",
    "cpu-offloading": f"{_NEWEST} --backend=cpu {_OFFLOADING} --time=20m --seed=80",
    "cpu": f"{_NEWEST} --backend=cpu --time=30m --seed=76",
    "cpu-presets": f"{_WITH_JAMBA} --backend=cpu --time=30m --seed=77",
    "cpu-async": "--vllm=0.34.0 --backend=cpu --model=jamba --front=async --time=10m --seed=78",
}


def arguments(name):
    return ("fuzz", "--workers=1", *RUNS[name].split(), f"--out={tables.PARTS / name}")


def _core_minutes_so_far():
    times = os.times()
    return (times.children_user + times.children_system) / 60


def _run(name):
    shutil.rmtree(tables.PARTS / name, ignore_errors=True)
    before = _core_minutes_so_far()
    done = command(*arguments(name), timeout=3 * 3600)
    assert done.returncode in (0, 1), done.stderr
    result = json.loads((tables.PARTS / name / "result.json").read_text())
    return result, round(_core_minutes_so_far() - before)


def result_of(name):
    return tables.part(name, _run, name)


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
        result, minutes = result_of(name)
        new = [finding["trace"] for finding in result["findings"] if not finding["known"]]
        counts = [minutes, f"{result['transitions']:,}", len(result["findings"]) - len(new)]
        summary.append([name, f"`{flags}`", *counts, covering(result, new)])
        reach.append([name, *(result["reached"][situation] for situation in CORE_SITUATIONS)])
    plain_rows = []
    for seed in range(1, 11):
        *counts, new = tables.part(f"plain-{seed}", plain, seed)
        plain_rows.append([seed, *counts, ", ".join(new) or "none"])
    tables.write(
        "campaigns",
        "Long searches",
        __doc__,
        tables.table(["run", "flags", "core-minutes", "transitions", "known", "new"], summary),
        "## Plain `fuzz --vllm 0.35.0`, which takes the `cpu` backend",
        tables.table(["seed", "exit status", "transitions", "known", "new"], plain_rows),
        "## How often each situation was reached",
        tables.table(["run", *CORE_SITUATIONS], reach),
    )


if __name__ == "__main__":
    main()
