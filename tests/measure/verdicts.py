"""Every row runs the `fuzz` command itself. The runs of a changed tree had the machine alone, with
default flags and the `cpu` backend; their times include start-up. All others have one worker, and
shared the cores with other work. The trace of each finding that a run called new is replayed, and
listed under the fixture that now covers it. Fixtures and fixes were added for the real bugs that
these seeds and long runs had found, so another seed may still fail on a bug that has no fixture.
"""

import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.triage.evidence import FIXES
from tests import trees
from tests.faults.catalog import FAULTS
from tests.faults.lookalikes import LOOKALIKES
from tests.harness import command, command_json
from tests.measure import tables
from tests.measure.campaigns import covering

_MODELS = {"0.34.0": "jamba,mamba,mamba2,nemotron-h", "0.35.0": "mamba2,nemotron-h"}
_NEWEST = f"--vllm=0.35.0 --model={_MODELS['0.35.0']} --backend=sim"
_OFFLOADING = "--engine=kv_offloading_size=0.00025 --engine=enable_prefix_caching=true"
LONG = {
    "ten-minutes": f"{_NEWEST} --time=10m --seed=11",
    "million": f"{_NEWEST} --front=sync {_OFFLOADING} --transitions=1000000 --seed=71",
}
CHANGES = {
    "none": (),
    "a parent is dropped by its child's ID": (
        LOOKALIKES["parallel-sampling-abort-keeps-parent"].edit,
    ),
    "a shortfall of one block is let through": (LOOKALIKES["sync-load-overdraws-pool"].edit,),
    "a preempted request keeps its row": (FAULTS["preempted-keeps-row"].edit,),
    "the fix of resume-from-unwritten-state": FIXES["resume-from-unwritten-state"].edits,
}


def _search(name, flags):
    shutil.rmtree(folder := tables.PARTS / name, ignore_errors=True)
    status = command("fuzz", "--workers=1", *flags.split(), f"--out={folder}", timeout=9000)
    return status.returncode, json.loads((folder / "result.json").read_text())


def seeded(version, seed):
    name, flags = f"{version}-{seed}", f"--vllm={version} --model={_MODELS[version]} --seed={seed}"
    return tables.part(name, _search, name, flags)


def long_run(name):
    return tables.part(name, _search, name, LONG[name])


def _judge_change(name):
    with tempfile.TemporaryDirectory() as folder:
        trees.change(tree := trees.copy_of("0.35.0", Path(folder)), *CHANGES[name])
        began = time.monotonic()
        flags = (f"--vllm={tree}", "--baseline=0.35.0", "--seed=1")
        status, result = command_json("fuzz", *flags, cwd=folder)
        seconds = round(time.monotonic() - began)
    new = [f"`{f['cause']}`" for f in result["findings"] if f.get("status") == "introduced"]
    named = [", ".join(names) or "none" for names in (new, result["fixed"])]
    return [name, status, result["verdict"], f"{seconds} s", *named]


def changed(name):
    return tables.part(f"change-{list(CHANGES).index(name)}", _judge_change, name)


def _known(result, key):
    return sum(finding[key] for finding in result["findings"] if finding["known"])


def _seeds_row(version):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(seeded, [version] * 10, range(1, 11)))
    return [
        version,
        _MODELS[version].replace(",", ", "),
        f"{sum(status == 0 for status, _ in runs)} of 10",
        sum(result["verdict"] == "inconclusive" for _, result in runs),
        f"{sum(result['transitions'] for _, result in runs):,}",
        " of ".join(str(sum(_known(r, key) for _, r in runs)) for key in ("checked", "count")),
    ]


def _long_row(name):
    _, result = long_run(name)
    new = [finding for finding in result["findings"] if not finding["known"]]
    not_again = [f for f in new if "not show again" in (f["confirmation"] or "")]
    return [
        f"`{LONG[name]}`",
        f"{result['transitions']:,}",
        f"{result['triage_seconds']:.0f} s of {result['seconds']:.0f} s",
        f"{_known(result, 'checked')} of {_known(result, 'count')}",
        len(not_again) + len(result["harness_faults"]),
        covering(result, [finding["trace"] for finding in new]),
    ]


def main():
    judged = "known sightings judged"
    tables.write(
        "verdicts",
        "Verdicts",
        __doc__,
        "## Stock releases: a minute on `cpu`, with seeds 1 to 10",
        tables.table(
            ["vLLM", "models", "exit 0", "inconclusive", "transitions", judged],
            map(_seeds_row, _MODELS),
        ),
        "## A copy of 0.35.0's source, against 0.35.0",
        tables.table(
            ["change", "exit status", "verdict", "time", "introduced", "fixed"],
            map(changed, CHANGES),
        ),
        "## Long runs",
        tables.table(
            ["flags", "transitions", "triage", judged, "did not replay", "new"],
            map(_long_row, LONG),
        ),
    )


if __name__ == "__main__":
    sys.exit(main())
