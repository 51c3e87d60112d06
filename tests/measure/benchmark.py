"""All on vLLM 0.34.0 with `jamba`, unless a row says otherwise. Costs are CPU time, summed over the
harness's process and the engine's, with engine start-up left out. Times to catch are search time,
which grows when other work shares the cores, as it did here.
"""

import tomllib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from tests.faults.catalog import FAULTS
from tests.faults.mutants import Mutant
from tests.measure import catches, costs, shapes, tables, unreached

# Why a fault survives or a region is not reached: model-written, from reading vLLM's code.
NOTES = tomllib.loads(Path(__file__).with_name("benchmark_notes.toml").read_text())
SEEDS = range(1, 6)


def measure():
    faults = [*FAULTS, *catches.MUTANTS]
    races = catches.race(faults)
    jobs = {
        "sim": (costs.overhead, "sim", 200),
        "cpu": (costs.overhead, "cpu", 20),
        "short": (costs.by_trace_length, 300),
        "long": (costs.by_trace_length, 3000),
        "run-time": (costs.by_run_time, 200),
        "unwritten": (catches.unwritten_state, SEEDS),
        "shapes": (shapes.measure,),
        "coverage": (catches.coverage, 600),
    }
    # A process for each part, so that none inherits another's memory.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        futures = {name: pool.submit(tables.part, name, *job) for name, job in jobs.items()}
    return {name: future.result() for name, future in futures.items()}, races


def seconds(race, search):
    return race[search][0] if race[search] else catches.LIMIT


def targets(parts, races):
    caught = [race for race in races.values() if race["ours"]]
    medians = {s: median(seconds(race, s) for race in caught) for s in catches.SEARCHES}
    unwritten = [found or (float("inf"), 0) for found in parts["unwritten"]]
    early, late = parts["run-time"]
    sim, cpu, short, long = (parts[name] for name in ("sim", "cpu", "short", "long"))
    times, share, plain = "{:.2f}x".format, "{:.0%}".format, "{:.0f}".format
    at_most = (
        ("time over a bare engine, `cpu`", cpu["checked"] / cpu["bare"], 1.25, times),
        ("time over a bare engine, `sim`", sim["checked"] / sim["bare"], 2, times),
        (f"time per transition, {long[0]:,} against {short[0]:,}", long[1] / short[1], 1.2, times),
        ("memory, the same two traces", long[2] / short[2], 1.2, times),
        ("time per transition, 200 s of search against 20 s", late[1] / early[1], 1.2, times),
        ("peak memory, the same search", late[2] / early[2], 1.2, times),
        (
            "median time to catch, over uniform's",
            medians["ours"] / medians["uniform"],
            1 / 3,
            times,
        ),
        ("report 57580 on 0.35.0: median s, 5 seeds", median(u[0] for u in unwritten), 300, plain),
        ("the same: most operations, shrunk", max(u[1] for u in unwritten), 10, plain),
    )
    at_least = (
        ("share of a `sim` search inside vLLM", sim["bare"] / sim["search"], 0.4, share),
        (f"faults caught in 60 s, of {len(races)}", len(caught) / len(races), 0.95, share),
    )
    rows = [
        [
            what,
            show(value),
            f"{bound} {show(goal)}",
            "yes" if sign * value <= sign * goal else "**no**",
        ]
        for group, bound, sign in ((at_most, "at most", 1), (at_least, "at least", -1))
        for what, value, goal, show in group
    ]
    return tables.table(["measure", "result", "target", "met"], rows)


def profile(parts):
    def stages(s):
        return {
            "vLLM's add, abort and step": s["bare"],
            "probes and the snapshot": s["probed"] - s["bare"],
            "serialising the observation": s["serialised"] - s["probed"],
            "switching between the two processes": s["checked"] - s["serialised"] - s["checks"],
            "the ledger and the invariants": s["checks"],
            "Hypothesis, resets and the drain's checks": s["search"] - s["checked"],
        }

    columns = [
        (stages(parts[backend]), parts[backend]["transitions"]) for backend in ("sim", "cpu")
    ]
    rows = [[stage, *(f"{c[stage] / n * 1e6:.0f}" for c, n in columns)] for stage in columns[0][0]]
    return tables.table(["microseconds for each transition", "`sim`", "`cpu`"], rows)


def title(name):
    if name in FAULTS:
        return name
    mutant = Mutant.named(name)
    return f"{mutant.kind} in `{mutant.function.rpartition('.')[2]}`, {mutant.line}:{mutant.column}"


def catch_tables(races):
    caught = {name: race for name, race in races.items() if race["ours"]}
    searches = list(catches.SEARCHES)
    rows = [
        [
            title(name),
            race["ours"][1],
            *(f"{race[s][0]:.1f}" if race[s] else "missed" for s in searches),
        ]
        for name, race in caught.items()
    ]
    for label, summary in (("median", median), ("total", sum)):
        figures = (summary(seconds(race, s) for race in caught.values()) for s in searches)
        rows.append([f"**{label}**", "", *(f"{figure:.1f}" for figure in figures)])
    survivors = [
        [title(name), NOTES["survivors"].get(name, "not yet explained")]
        for name in races
        if name not in caught
    ]
    return (
        tables.table(["fault", "named as", *(f"{search}, s" for search in searches)], rows),
        tables.table(["survivor", "why"], survivors),
    )


def coverage_tables(transitions, files):
    covered = {path: file for path, file in files.items() if "/core/" in path}
    rows, regions = [], {}
    for path, file in covered.items():
        module = path.rpartition("/core/")[2]
        rows.append(
            [f"`{module}`", file["summary"]["covered_branches"], file["summary"]["num_branches"]]
        )
        for (function, condition), missing in unreached.regions(path, file).items():
            why = unreached.reason(function, condition, NOTES["regions"])
            regions.setdefault(why or f"Not explained: `{condition}`", Counter())[function] += (
                missing
            )
    rows.append(["**all**", *(sum(row[column] for row in rows) for column in (1, 2))])
    rows = [[*row, f"{row[1] / row[2]:.0%}"] for row in rows]
    missed = [
        [why, found.total(), ", ".join(f"`{name}` {n}" for name, n in found.items())]
        for why, found in sorted(regions.items(), key=lambda item: -item[1].total())
    ]
    return (
        f"One `sim` search of 10 minutes under coverage.py, {transitions:,} transitions.",
        tables.table(["file", "branches taken", "of", "share"], rows),
        tables.table(["why not reached", "branches", "where"], missed),
    )


def shape_tables(measured):
    speeds = [[name, f"{speed:.0f}"] for name, speed in measured["speeds"].items()]
    faults = [
        [name, f"{found[0]:.1f}", found[1], f"{found[2]} of 10"]
        if found
        else [name, "missed", "", ""]
        for name, found in measured["faults"].items()
    ]
    return (
        NOTES["text"]["shapes"].strip(),
        tables.table(["shape", "transitions a second"], speeds),
        tables.table(["planted fault", "search, s", "operations", "replays that fail"], faults),
        f"A worker killed in a step is a finding in {measured['killed']:.0f} s, start-up included.",
    )


def main():
    parts, races = measure()
    caught, survivors = catch_tables(races)
    tables.write(
        "benchmark",
        "Benchmark",
        __doc__,
        targets(parts, races),
        "## Where the time goes",
        profile(parts),
        NOTES["text"]["profile"].strip(),
        "## Planted faults",
        NOTES["text"]["faults"].strip(),
        caught,
        survivors,
        "## A server's shapes",
        *shape_tables(parts["shapes"]),
        "## Branch coverage",
        NOTES["text"]["coverage"].strip(),
        *coverage_tables(*parts["coverage"]),
    )


if __name__ == "__main__":
    main()
