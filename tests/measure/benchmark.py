"""Each run is `fuzz --backend sim --time 60 --workers 1` on vLLM 0.35.0 with `nemotron-h`, the
newest release that both commits support. The two commits run at the same time, each held to a core
of its own, as the shards of a search have. For the rates they swap cores every two seconds, since
a shared machine's cores differ by a quarter from one minute to the next. The rate is `transitions`
over `seconds`, which leaves out starting engines. The whole run has all that the command did,
loading vLLM included.

A lookalike is a planted one-line regression with the signature of a known bug. It is caught once a
search of that release and model, with no setting pinned, reports that signature as new, within
100,000 transitions. Triage was tuned with these ten in view.
"""

import argparse
import compileall
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil

from conformance.search.plan import Plan
from conformance.search.search import Search
from conformance.trace.fixtures import shipped_fixtures
from tests.faults.catalog import patch_for
from tests.faults.lookalikes import LOOKALIKES, RELEASE
from tests.harness import command_json, engine_on, known_on, python_of
from tests.measure import parts, tables

EARLIER = "001734a"
_PROJECT = Path(__file__).parents[2]
_TURN_SECONDS = 2
_KEPT = tables.REPORTS / "parts/benchmark"


def _search(source, seed):
    """`python -m` takes the package from the folder that it runs in."""
    flags = (f"--vllm={RELEASE}", "--backend=sim", "--model=nemotron-h", "--time=60")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        own = (f"--seed={seed}", "--workers=1", f"--out={out}", "--shrink-time=1s")
        _, result = command_json("fuzz", *flags, *own, cwd=source)
    return result | {"wall": time.monotonic() - began}


def _kept(commit, source, seed):
    return parts.kept(_KEPT / f"{commit}-{seed}.json", _search, source, seed)


def _side_by_side(sources, seed):
    cores = sorted(os.sched_getaffinity(0))[:2]

    def on_core(core, each):
        # It holds for this thread, and for the processes that it starts.
        os.sched_setaffinity(0, {core})
        return _kept(*each, seed)

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(on_core, *each) for each in zip(cores, sources.items(), strict=True)]
        while wait(runs, timeout=_TURN_SECONDS).not_done:
            cores.reverse()
            _move(
                {Path(source): core for source, core in zip(sources.values(), cores, strict=True)}
            )
    return [each.result() for each in runs]


def _move(core_by_folder):
    for command in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            core = core_by_folder[Path(command.cwd())]
            for process in (command, *command.children(recursive=True)):
                with suppress(psutil.NoSuchProcess, ProcessLookupError):
                    for thread in process.threads():
                        os.sched_setaffinity(thread.id, {core})


def _speed(sources, seeds):
    runs = [_side_by_side(sources, seed) for seed in seeds]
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
        [what, f"{earlier:.0f}", f"{now:.0f}", f"{now / earlier:.2f}"]
        for what, earlier, now in zip(measures, *columns, strict=True)
    ]


def _to_catch(lookalike, seed):
    expect = shipped_fixtures()[lookalike].expect

    def check(search):
        search.is_over = any(
            f.is_new and expect.matches(f.signature) for f in search.result.findings
        )

    known = known_on(RELEASE)
    plan = Plan("nemotron-h", inf, seed, known=known, shrink_seconds=0, transitions=100_000)
    with engine_on(RELEASE, "sim", patch=patch_for(f"like {lookalike}")) as engine:
        result = (search := Search(engine, plan, check)).run()
    check(search)
    return search.is_over and result.transitions


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", type=int, nargs="+", help="the first also serves the lookalikes")
    parser.add_argument("--resume", action="store_true", help="keep the runs in reports/parts")
    given = parser.parse_args()
    parts.folder_for(_KEPT.name, given.resume)
    python_of(RELEASE)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", EARLIER], cwd=_PROJECT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        sources = {EARLIER: earlier, "now": _PROJECT}
        for source in sources.values():
            compileall.compile_dir(Path(source, "conformance"), quiet=1)
        speed = _speed(sources, given.seeds)
    caught = parts.on_all_cores(_KEPT, _to_catch, [(name, given.seeds[0]) for name in LOOKALIKES])
    tables.write(
        "benchmark",
        "Benchmark",
        __doc__,
        f"The seeds are {', '.join(map(str, given.seeds))}. The lookalikes had only the first.",
        tables.table(["measure", *sources, "ratio"], speed),
        tables.table(
            ["lookalike of", "transitions until caught"],
            [[f"`{name}`", f"{n:,}" if n else "missed"] for (name, _), n in caught.items()],
        ),
    )


if __name__ == "__main__":
    main()
