"""All on vLLM 0.34.0 with `jamba`, unless a row says otherwise. The costs were measured with
nothing else running. Times to catch are search time, which grows when other work shares the cores,
as it did here.
"""

import argparse
import tomllib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from tests.faults.catalog import FAULTS
from tests.faults.mutants import Mutant
from tests.measure import catches, costs, memory, rates, shapes, tables, unreached

# Why a fault survives or a region is not reached: model-written, from reading vLLM's code.
NOTES = tomllib.loads(Path(__file__).with_name("benchmark_notes.toml").read_text())
SEEDS = range(1, 6)
_SEARCHES_BEGIN = "## Planted faults"
times, share, plain = "{:.2f}x".format, "{:.0%}".format, "{:.0f}".format


def measure_costs(traffic, crowd):
    """These need an idle machine."""
    jobs = {
        "rates": (rates.measure, 30, range(1, 5)),
        "sim": (costs.overhead, "sim", 200),
        "cpu": (costs.overhead, "cpu", 20),
        "traffic": (costs.overhead_of, traffic),
        "growth": (costs.growth,),
        "run-time": (costs.by_run_time, 200),
        "limits": (memory.at_the_limits,),
        "crowd": (memory.of_replay, crowd),
    }
    return _parts(jobs)


def measure_searches():
    jobs = {
        "shapes": (shapes.measure,),
        "unwritten": (catches.unwritten_state, SEEDS),
        "coverage": (catches.coverage, 600),
    }
    return _parts(jobs), catches.race([*FAULTS, *catches.MUTANTS])


def _parts(jobs):
    # A process for each part, so that none inherits another's memory.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        futures = {name: pool.submit(tables.part, name, *job) for name, job in jobs.items()}
    return {name: future.result() for name, future in futures.items()}


def seconds(race, search):
    return race[search][0] if race[search] else catches.LIMIT


def cost_targets(parts):
    early, late = parts["run-time"]
    sim, cpu, traffic = (parts[name] for name in ("sim", "cpu", "traffic"))
    at_most = (
        ("time over a bare engine, `cpu`", cpu["checked"] / cpu["bare"], 1.25, times),
        ("time over a bare engine, `sim`", sim["checked"] / sim["bare"], 2, times),
        ("the same, for production traffic", traffic["checked"] / traffic["bare"], 2, times),
        *(
            (f"time per transition, with ten times the {what}", large / small, 1.2, times)
            for what, (small, large) in parts["growth"].items()
        ),
        ("MB in the command, with 2,000 requests at once", parts["crowd"][0], 100, plain),
        *(
            (f"MB in all processes, for {what}", together, 2000, plain)
            for what, (_, together, _) in parts["limits"].items()
        ),
        ("time per transition, 200 s of search against 20 s", late[1] / early[1], 1.2, times),
        ("peak memory, the same search", late[2] / early[2], 1.2, times),
    )
    at_least = (
        *(
            (f"`sim` search rate over {rates.FIRST_RELEASE}'s, {mix}", ours / first, 2, times)
            for mix, (first, ours) in parts["rates"].items()
        ),
        ("share of a `sim` search inside vLLM", sim["bare"] / sim["search"], 0.4, share),
    )
    return _rows(at_most, at_least)


def search_targets(parts, races):
    caught = [race for race in races.values() if race["ours"]]
    ours, uniform = (median(seconds(race, s) for race in caught) for s in ("ours", "uniform"))
    unwritten = [found or (float("inf"), 0) for found in parts["unwritten"]]
    at_most = (
        ("median time to catch, over uniform's", ours / uniform, 1 / 3, times),
        ("report 57580 on 0.35.0: median s, 5 seeds", median(u[0] for u in unwritten), 300, plain),
        ("the same: most operations, shrunk", max(u[1] for u in unwritten), 10, plain),
    )
    at_least = ((f"faults caught in 60 s, of {len(races)}", len(caught) / len(races), 0.95, share),)
    return _rows(at_most, at_least)


def _rows(at_most, at_least):
    return [
        [
            what,
            show(value),
            f"{bound} {show(goal)}",
            "yes" if sign * value <= sign * goal else "**no**",
        ]
        for group, bound, sign in ((at_most, "at most", 1), (at_least, "at least", -1))
        for what, value, goal, show in group
    ]


def profile(parts):
    stages = {
        "vLLM's add, abort and step": ("bare", None),
        "probes and the snapshot": ("probed", "bare"),
        "the ledger, the invariants and the log": ("checked", "probed"),
        "Hypothesis, resets and the drain's checks": ("search", "checked"),
    }

    def cell(seconds, stage, before):
        if stage not in seconds:
            return ""
        return f"{(seconds[stage] - seconds.get(before, 0)) / seconds['transitions'] * 1e6:.0f}"

    rows = [
        [what, *(cell(parts[column], *ends) for column in ("sim", "cpu", "traffic"))]
        for what, ends in stages.items()
    ]
    header = ["microseconds for each transition", "`sim`", "`cpu`", "production traffic"]
    return tables.table(header, rows)


def rate_table(parts):
    rows = [[mix, *(f"{rate:.0f}" for rate in both)] for mix, both in parts["rates"].items()]
    return tables.table(["transitions a second", rates.FIRST_RELEASE, "now"], rows)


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
        [title(name), NOTES["survivors"].get(name, "Not yet explained.")]
        for name, race in races.items()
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


def on_searches():
    """Their rows of the targets, and their sections."""
    parts, races = measure_searches()
    return search_targets(parts, races), [
        _SEARCHES_BEGIN,
        NOTES["text"]["faults"].strip(),
        *catch_tables(races),
        "## A server's shapes",
        *shape_tables(parts["shapes"]),
        "## Branch coverage",
        NOTES["text"]["coverage"].strip(),
        *coverage_tables(*parts["coverage"]),
    ]


def on_searches_as_reported(cost_rows):
    head, begin, rest = (tables.REPORTS / "benchmark.md").read_text().partition(_SEARCHES_BEGIN)
    first_table = next(block for block in head.split("\n\n") if block.startswith("|"))
    rows = [line[2:-2].split(" | ") for line in first_table.splitlines()[2:]]
    costs_named = {row[0] for row in cost_rows}
    return [row for row in rows if row[0] not in costs_named], [begin + rest.rstrip()]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("traffic", help="a trace of production traffic")
    parser.add_argument("crowd", help="a trace that adds 2,000 requests at once")
    parser.add_argument("--costs", action="store_true", help="keep what it says of searches")
    parser.add_argument("--resume", action="store_true")
    given = parser.parse_args()
    parts = measure_costs(given.traffic, given.crowd)
    cost_rows = cost_targets(parts)
    rows, sections = on_searches_as_reported(cost_rows) if given.costs else on_searches()
    kept = f'The last {len(rows)} rows, and all from "Planted faults" on, are from an earlier run.'
    tables.write(
        "benchmark",
        "Benchmark",
        __doc__,
        tables.table(["measure", "result", "target", "met"], cost_rows + rows),
        *([kept] if given.costs else []),
        "## Where the time goes",
        profile(parts),
        NOTES["text"]["profile"].strip(),
        rate_table(parts),
        NOTES["text"]["rates"].strip(),
        *sections,
    )


if __name__ == "__main__":
    main()
