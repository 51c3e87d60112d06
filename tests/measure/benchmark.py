"""Each run is `fuzz --backend sim --time 60` on vLLM 0.35.0 with `nemotron-h`, the newest release
that both commits support. The two commits take turns, with nothing else running. The rate is
`transitions` over `seconds`, which leaves out starting engines. The whole run has all that the
command did, loading vLLM included.

A lookalike is a planted one-line regression with the signature of a known bug. It is caught if a
search of a minute, with nothing pinned and one worker, reports that signature as new. Triage was
tuned with these ten in view. These searches ran two at a time.
"""

import argparse
import compileall
import json
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.process.supervisor.supervised import PATCH_VARIABLE
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.lookalikes import LOOKALIKES, RELEASE
from tests.harness import command_json, python_of
from tests.measure import tables

EARLIER = "001734a"
_PROJECT = Path(__file__).parents[2]
_KEPT = tables.REPORTS / "parts"


def _search(source, seed, workers, lookalike=None):
    """`python -m` takes the package from the folder that it runs in."""
    flags = (f"--vllm={RELEASE}", "--backend=sim", "--model=nemotron-h", "--time=60")
    planted = {PATCH_VARIABLE: f"{source}/tests/faults/plant.py::like {lookalike}"}
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        own = (f"--seed={seed}", f"--workers={workers}", f"--out={out}", "--shrink-time=1s")
        _, result = command_json("fuzz", *flags, *own, cwd=source, env=lookalike and planted)
    return result | {"wall": time.monotonic() - began}


def _kept(commit, source, *search):
    path = _KEPT / f"{'-'.join(map(str, (commit, *search)))}.json"
    if not path.exists():
        path.write_text(json.dumps(_search(source, *search)))
    return json.loads(path.read_text())


def _speed(sources, seeds, workers):
    runs = [[_kept(*each, seed, workers) for each in sources.items()] for seed in seeds]
    columns = []
    for own in zip(*runs, strict=True):
        transitions, seconds, triage, wall = (
            sum(run[key] for run in own)
            for key in ("transitions", "seconds", "triage_seconds", "wall")
        )
        judged = sum(finding["checked"] for run in own for finding in run["findings"])
        columns.append(
            (transitions / seconds, transitions / wall, 100 * triage / seconds, judged / len(own))
        )
    measures = (
        "transitions a second",
        "transitions a second of the whole run",
        "triage, in % of the search's time",
        "sightings of known bugs that a run judged",
    )
    return [
        [workers, what, f"{earlier:.0f}", f"{now:.0f}", f"{now / earlier:.2f}"]
        for what, earlier, now in zip(measures, *columns, strict=True)
    ]


def _is_caught(commit, source, seed, lookalike):
    expect = shipped_fixtures()[lookalike].expect
    return any(
        (each["invariant"], each["kind"], each["cause"], bool(each["known"]))
        == (expect.invariant, expect.kind, expect.cause, False)
        for each in _kept(commit, source, seed, 1, lookalike)["findings"]
    )


def _lookalikes(sources, seed):
    with ThreadPoolExecutor(2) as pool:
        futures = {
            name: [pool.submit(_is_caught, *each, seed, name) for each in sources.items()]
            for name in LOOKALIKES
        }
    caught = {name: [each.result() for each in both] for name, both in futures.items()}
    rows = [[f"`{name}`", *("yes" if c else "no" for c in both)] for name, both in caught.items()]
    return [*rows, ["all", *map(sum, zip(*caught.values(), strict=True))]]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", type=int, nargs="+", help="the first also serves the lookalikes")
    parser.add_argument("--resume", action="store_true", help="keep the runs in reports/parts")
    given = parser.parse_args()
    if not given.resume:
        shutil.rmtree(_KEPT, ignore_errors=True)
    _KEPT.mkdir(exist_ok=True)
    python_of(RELEASE)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", EARLIER], cwd=_PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        sources = {EARLIER: earlier, "now": _PROJECT}
        for source in sources.values():
            compileall.compile_dir(Path(source, "conformance"), quiet=1)
        speed = _speed(sources, given.seeds, 1) + _speed(sources, given.seeds[:1], 2)
        caught = _lookalikes(sources, given.seeds[0])
    tables.write(
        "benchmark",
        "Benchmark",
        __doc__,
        f"The seeds are {', '.join(map(str, given.seeds))}. Two workers had only the first.",
        tables.table(["workers", "measure", *sources, "ratio"], speed),
        tables.table(["lookalike of", *sources], caught),
    )


if __name__ == "__main__":
    main()
