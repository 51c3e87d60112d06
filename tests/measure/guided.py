"""Two searches of `fuzz --model all --backend sim --seed 1` on 0.35.0, side by side, of 300,000
transitions each. One mutates its corpus, and one only generates. A known bug's signature counts
from when it is first seen, in search time. With one seed they are rough. The search's rules and
the fixtures were written with these bugs in view.

The planted fault has `_preempt_request` add to `num_stale_output_tokens` in place of setting it,
which takes a second preemption while the first is in flight. It is searched for in the same way,
on the sync front and for up to 60 s. The mutation that repeats a disruption was written with it
in view.
"""

from concurrent.futures import ProcessPoolExecutor
from math import inf

from conformance.run.model_choice import choose_models
from conformance.search.search import Plan, Search
from conformance.trace.write import dumps
from tests.faults.catalog import patch_for
from tests.harness import IN_PROCESS, engine_on, hunt, known_on
from tests.measure import tables

VERSION, SEED, TRANSITIONS, FAULT_SECONDS = "0.35.0", 1, 300_000, 60
_MARKS = (30, 60, 180)


def searched(mutates):
    with engine_on(VERSION, "sim") as engine:
        first, *more = choose_models(engine.build, ["all"], SEED)
        plan = {"known": known_on(VERSION), "more_models": tuple(more), "mutates": mutates}
        whole = Plan(first, inf, SEED, transitions=TRANSITIONS, shrink_seconds=10, **plan)
        result = Search(engine, whole).run()
        engine.patch(patch_for("stale-outputs-add-up"))
        quarry = {"it": lambda found: found.signature.invariant == "progress"}
        stall = hunt(
            engine, first, SEED, FAULT_SECONDS, quarry, shrinks=False, **plan, **IN_PROCESS
        )
    for finding in result.findings:
        if not finding.known_as:
            print(finding.signature, finding.evidence, dumps(finding.trace), sep="\n")
    times = [finding.first_seen_s for finding in result.findings if finding.known_as]
    core = [of for name, of in result.coverage.items() if name.startswith("v1/core/")]
    lines = sum(of.lines for of in core)
    return [
        f"{result.seconds:.0f}",
        *(sum(time <= mark for time in times) for mark in _MARKS),
        len(times),
        len(result.findings) - len(times),
        f"{1 - sum(len(of.missed) for of in core) / lines:.0%}" if lines else "not followed",
        f"{stall['it'].first_seen_s:.0f}" if stall else "not found",
    ]


def row_for(mutates):
    name = "mutating" if mutates else "generating only"
    return [name, *tables.part(f"guided {name}", searched, mutates)]


def main():
    header = ["search", "seconds", *(f"known signatures by {mark} s" for mark in _MARKS), "in all"]
    header += ["new findings", "lines of `v1/core/` seen to run", "the planted fault, s"]
    with ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(row_for, (True, False)))
    tables.write("guided", "Mutating against generating", __doc__, tables.table(header, rows))


if __name__ == "__main__":
    main()
