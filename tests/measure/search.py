"""How well the search finds what it was not told about. Each search is that of
`fuzz --model all --backend sim` on one shard, and two run at a time. Times are by the clock, and
include starting engines, so they are no less than CPU time.
"""

import argparse
import tomllib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from math import inf
from pathlib import Path
from statistics import median, median_high

from tests.faults.mutants import Mutant
from tests.measure import catches, covered, fresh_faults, open_bugs, tables, unreached

# Why a fault changes nothing or a region is not reached: model-written, from reading vLLM's code.
NOTES = tomllib.loads(Path(__file__).with_name("search_notes.toml").read_text())
SEEDS, LONG, SHORT = (1, 2, 3), 600, 180
_SEEDS_OF = {"guided": SEEDS, "generated": SEEDS[:1], "plain rules": SEEDS[:1]}
_SECONDS_OF = {"guided": LONG, "generated": LONG, "plain rules": SHORT}
_SEARCHES = {
    "guided": catches.Timed,
    "generated": open_bugs.Generating,
    "plain rules": open_bugs.WithPlainRules,
}
_REGIONS = {
    "scheduler": "v1.core.sched.",
    "cache managers": "v1.core.",
    "connectors": "distributed.",
    "model runner": "v1.worker.",
    "requests and outputs": "v1.",
}
share = "{:.0%}".format


def measure(source, seed, count):
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        part = partial(pool.submit, tables.part)
        lines = part("lines", fresh_faults.executed_lines)
        others = {
            "coverage": part("branches", catches.coverage, LONG),
            **{
                each: part(f"stall {each}", open_bugs.overlapping_preemptions, each)
                for each in SEEDS
            },
        }
        names = fresh_faults.drawn(lines.result(), count, seed)
        theirs = part(f"their tests {seed} {count}", fresh_faults.by_their_tests, names, source)
        searched = [name for name in names if name not in NOTES["unchanged"]]
        races = [pool.submit(fresh_faults.race, searched[at::4]) for at in range(4)]
        met = {
            (how, each): part(
                f"{how} {each}", open_bugs.first_meetings, search, each, _SECONDS_OF[how]
            )
            for how, search in _SEARCHES.items()
            for each in _SEEDS_OF[how]
        }
        ours = {name: found for race in races for name, found in race.result().items()}
        missed = [name for name in ours if not ours[name] and _region(name) != "model runner"]
        halves = [pool.submit(fresh_faults.costs, ["", *missed][at::2]) for at in range(2)]
    done = {key: future.result() for key, future in (met | others).items()}
    done["costs"] = {name: found for half in halves for name, found in half.result().items()}
    return names, ours, theirs.result(), done


def _title(name):
    mutant = Mutant.named(name)
    function = mutant.function.partition(":")[2]
    return f"{mutant.kind} in `{function}`, {mutant.line}:{mutant.column}"


def _region(name):
    function = Mutant.named(name).function
    return next(region for region, start in _REGIONS.items() if function.startswith(start))


def on_faults(names, ours, theirs, seed):
    by_them, aside = theirs["caught"], [name for name in names if name not in ours]
    assert not [name for name in aside if by_them[name]], "their tests show that it changes things"

    def counts(some):
        caught = (sum(bool(found[name]) for name in some) for found in (ours, by_them))
        return [len(some), *caught, sum(bool(ours[name] or by_them[name]) for name in some)]

    rows = [[region, *counts([n for n in ours if _region(n) == region])] for region in _REGIONS]
    total, caught, they_caught, either = counts(ours)
    rows.append(["**all**", total, caught, they_caught, either])
    each = [
        [
            _title(name),
            "{:.0f} s, {}".format(*found) if found else "**missed**",
            "caught" if by_them[name] else "missed",
        ]
        for name, found in sorted(ours.items(), key=lambda pair: (pair[1] or [inf])[0])
    ]
    targets = [
        ["fresh faults that change behaviour", total, "at least 60", total >= 60],
        ["caught in 60 s each", share(caught / total), "at least 90%", caught >= 0.9 * total],
        ["caught by vLLM's tests", share(they_caught / total), "fewer", they_caught < caught],
    ]
    text = NOTES["text"]["faults"].strip().format(seed=seed, drawn=len(names), **theirs)
    return targets, [
        "## Fresh faults",
        text,
        tables.table(["region", "faults", "the search", "vLLM's tests", "either"], rows),
        tables.table(["fault", "the search", "vLLM's tests"], each),
        tables.table(
            ["set aside", "why it changes nothing"],
            [[_title(name), NOTES["unchanged"][name]] for name in aside],
        ),
    ]


def on_costs(ours, costs):
    rows = [
        [_title(name) if name else "**no fault**", *counts, what or "none"]
        for name, (*counts, what) in costs.items()
    ]
    more = sum(bool(name and what) for name, (*_, what) in costs.items())
    both = more + sum(map(bool, ours.values()))
    text = NOTES["text"]["costs"].strip()
    return [], [
        "## What a baseline adds",
        text.format(more=more, missed=len(costs) - 1, both=share(both / len(ours))),
        tables.table(["fault", "examples compared", "costlier", "cheaper", "warning"], rows),
    ]


def on_open_bugs(done):
    times = {
        how: [{bug: when or inf for bug, when in done[how, seed].items()} for seed in seeds]
        for how, seeds in _SEEDS_OF.items()
    }
    bugs = list(times["guided"][0])
    earlier = [bug for bug in bugs if bug in NOTES["earlier_bugs"]]
    later = [bug for bug in bugs if bug not in earlier]

    def found(how, some, seconds):
        return median_high(sum(run[bug] <= seconds for bug in some) for run in times[how])

    def of(some, seconds, goal):
        count = found("guided", some, seconds)
        figure = f"{count} of {len(some)}, {share(count / len(some))}"
        return [figure, f"at least {share(goal)}", count >= goal * len(some)]

    def clock(seconds):
        return "never" if seconds == inf else f"{seconds:.0f}"

    as_many = found("generated", bugs, LONG)
    took = median(sorted(run.values())[as_many - 1] for run in times["guided"])
    stall = median(done[seed][0] or inf for seed in SEEDS)
    stalls = ", ".join(
        f"{at:.0f} as {kind}" if at else "never" for at, kind in map(done.get, SEEDS)
    )
    targets = [
        ["the earlier open bugs, met in 3 minutes", *of(earlier, SHORT, 0.9)],
        ["the later ones, in 10 minutes", *of(later, LONG, 0.8)],
        [
            f"seconds to meet the {as_many} that generation alone meets in {LONG}",
            clock(took),
            f"at most {LONG // 3}",
            took <= LONG / 3,
        ],
        [
            "seconds to the fault that stalls after overlapping preemptions",
            stalls,
            "a median of 60",
            stall <= 60,
        ],
    ]
    rows = [
        [
            f"[{bug}](../fixtures/{bug}.toml)",
            "earlier" if bug in earlier else "later",
            *(", ".join(clock(run[bug]) for run in times[how]) for how in _SEARCHES),
        ]
        for bug in sorted(bugs, key=lambda bug: median(run[bug] for run in times["guided"]))
    ]
    by_time = [
        [how, *(found(how, bugs, s) if s <= _SECONDS_OF[how] else "" for s in (60, SHORT, LONG))]
        for how in _SEARCHES
    ]
    return targets, [
        "## The open bugs",
        NOTES["text"]["bugs"].strip(),
        tables.table([f"met, of {len(bugs)}", "in 1 minute", "in 3", "in 10"], by_time),
        tables.table(["bug", "known", *(f"{how}, s" for how in _SEARCHES)], rows),
    ]


def on_branches(transitions, files):
    rows, regions = [], {}
    for path, file in files.items():
        if any(fnmatch(path, pattern) for pattern in covered.COVERED):
            counts = file["summary"]["covered_branches"], file["summary"]["num_branches"]
            rows.append([f"`{path.rpartition('/core/')[2]}`", *counts])
            for (function, condition), missing in unreached.regions(path, file).items():
                why = unreached.reason(function, condition, NOTES["regions"]) or "Not explained"
                regions.setdefault(why, Counter())[function] += missing
    taken, total = (sum(row[column] for row in rows) for column in (1, 2))
    rows = [[*row, share(row[1] / row[2])] for row in (*rows, ["**all**", taken, total])]
    missed = [
        [why, found.total(), ", ".join(f"`{name}` {n}" for name, n in found.items())]
        for why, found in sorted(regions.items(), key=lambda item: -item[1].total())
    ]
    figure = f"{taken / total:.1%}"
    return [["branches taken in 10 minutes", figure, "at least 85%", taken >= 0.85 * total]], [
        "## Branch coverage",
        NOTES["text"]["coverage"].strip().format(transitions=transitions),
        tables.table(["file", "branches taken", "of", "share"], rows),
        tables.table(["why not reached", "branches", "where"], missed),
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source", help=f"the source of vLLM {fresh_faults.VERSION}, with its tests")
    parser.add_argument("seed", type=int, help="of the faults; take a new one for each report")
    parser.add_argument("--faults", type=int, default=80)
    parser.add_argument("--resume", action="store_true")
    given = parser.parse_args()
    names, ours, theirs, done = measure(given.source, given.seed, given.faults)
    parts = (
        on_faults(names, ours, theirs, given.seed),
        on_costs(ours, done["costs"]),
        on_open_bugs(done),
        on_branches(*done["coverage"]),
    )
    rows = [[*row[:3], "yes" if row[3] else "**no**"] for targets, _ in parts for row in targets]
    tables.write(
        "search",
        "What the search finds",
        __doc__,
        tables.table(["measure", "result", "target", "met"], rows),
        *(section for _, sections in parts for section in sections),
        "## What the search was shaped by",
        NOTES["text"]["rules"].strip(),
    )


if __name__ == "__main__":
    main()
