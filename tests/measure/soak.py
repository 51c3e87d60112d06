"""Searches of stock vLLM, and comparisons that should show nothing. Each runs the command on `sim`
with `--model all`, a seed of its own and one shard. Each finding that was new is replayed when
this report is written. If it is known by then, it was traced to vLLM's code and recorded. If it is
gone, it was a false alarm that has been mended. The refactorings are those of
`tests/refactorings.py`, made in a copy of the release.
"""

import re
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from tests import refactorings, trees
from tests.harness import BEFORE_NEWEST, NEWEST, as_json, command, command_json
from tests.measure import parts, tables

_SIM = "--backend=sim"
_RELEASES = NEWEST, BEFORE_NEWEST[0]
_SEARCHES, _SEARCHED = 5, 200_000  # for each release
_COMPARED = {"itself": 40_000, refactorings.all_six.__name__: 40_000}
_COMPARED |= {each.__name__: 5_000 for each in refactorings.REFACTORINGS}


def _run(name, subject, seed, transitions):
    with TemporaryDirectory() as folder:
        flags = [_SIM, "--model=all", f"--seed={seed}", "--workers=1", "--json"]
        flags += [f"--transitions={transitions}", "--shrink-time=5s"]
        flags += [f"--out={tables.REPORTS}/parts/soak/{subject}-{seed}"]
        if name == "diff":
            flags += [f"--baseline={NEWEST}"]
            if subject != "itself":
                getattr(refactorings, subject)(tree := trees.copy_of(NEWEST, Path(folder)))
            subject = NEWEST if subject == "itself" else tree
        done = command(name, f"--vllm={subject}", *flags, timeout=3600)
        # One refactoring takes the flag that the error suggests.
        if renames := re.findall(r"(?m)^  (--rename) (\S+)$", done.stderr):
            done = command(name, f"--vllm={subject}", *flags, *chain(*renames), timeout=3600)
    return as_json(done)[1]


def of_searches(done):
    rows = []
    for (name, release, seed, _), result in done.items():
        if name == "fuzz":
            new = [each for each in result["findings"] if not each["known"]]
            others = len(result["harness_faults"]) + len(result["unjudged"])
            counts = len(result["findings"]) - len(new), len(new), others
            rows.append([release, seed, f"{result['transitions']:,}", *counts, result["verdict"]])
    header = ["`fuzz` of", "seed", "transitions", "known", "new", "ours or unjudged", "verdict"]
    return tables.table(header, rows)


def of_findings(done):
    rows = []
    for (name, release, seed, _), result in done.items():
        for found in result["findings"] if name == "fuzz" else ():
            if not found["known"]:
                signature = [found[key] for key in ("invariant", "kind", "cause")]
                _, again = command_json("replay", found["trace"], f"--vllm={release}", _SIM)
                same = [f for f in again["findings"] if f["cause"] == found["cause"]]
                now = (f"known: `{f['known_as']}`" if f["known"] else "still new" for f in same)
                rows.append([seed, "; ".join(signature), next(now, "gone")])
    return [tables.table(["seed", "new finding", "now"], rows)] if rows else []


def _comparisons(done):
    rows = [
        [
            subject.replace("_", " "),
            seed,
            f"{result['transitions']:,}",
            sum(map(len, result["changed_and_run"].values())),
            len(result["differences"]),
            result["verdict"],
        ]
        for (name, subject, seed, _), result in done.items()
        if name == "diff"
    ]
    header = [f"`diff` of {NEWEST} and", "seed", "transitions", "changed lines that ran"]
    return tables.table([*header, "differences", "verdict"], rows)


def main():
    seed, folder = parts.seed_and_folder("soak")
    runs = [("fuzz", release, _SEARCHED) for _ in range(_SEARCHES) for release in _RELEASES]
    runs += [("diff", *each) for each in _COMPARED.items()]
    jobs = [(name, what, seed + at, budget) for at, (name, what, budget) in enumerate(runs)]
    done = parts.on_all_cores(folder, _run, jobs)
    sections = of_searches(done), *of_findings(done), _comparisons(done)
    tables.write("soak", "False alarms", __doc__, *sections)


if __name__ == "__main__":
    main()
