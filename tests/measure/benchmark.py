"""What the harness costs. All on vLLM 0.34.0 with `jamba`, unless a row says otherwise, and with
nothing else running. [What the search finds](search.md) is measured apart.
"""

import argparse
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.measure import costs, memory, rates, shapes, tables

NOTES = tomllib.loads(Path(__file__).with_name("benchmark_notes.toml").read_text())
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
        "shapes": (shapes.measure,),
    }
    return _parts(jobs)


def _parts(jobs):
    # A process for each part, so that none inherits another's memory.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        futures = {name: pool.submit(tables.part, name, *job) for name, job in jobs.items()}
    return {name: future.result() for name, future in futures.items()}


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
    parser = argparse.ArgumentParser()
    parser.add_argument("traffic", help="a trace of production traffic")
    parser.add_argument("crowd", help="a trace that adds 2,000 requests at once")
    parser.add_argument("--resume", action="store_true")
    given = parser.parse_args()
    parts = measure_costs(given.traffic, given.crowd)
    tables.write(
        "benchmark",
        "Benchmark",
        __doc__,
        tables.table(["measure", "result", "target", "met"], cost_targets(parts)),
        "## Where the time goes",
        profile(parts),
        NOTES["text"]["profile"].strip(),
        rate_table(parts),
        NOTES["text"]["rates"].strip(),
        "## A server's shapes",
        *shape_tables(parts["shapes"]),
    )


if __name__ == "__main__":
    main()
