"""Each search is that of `fuzz --no-known --vllm RELEASE --seed N`, on the `cpu` backend, with
nothing pinned. It is stopped once it has found the bugs listed for its release, or at the limit.
The fixtures serve only to recognise a signature afterwards. Times are search time until the first
sighting, over seeds 1 to 10. Operations are those of the shrunk trace.
"""

from math import inf
from statistics import median

from conformance.trace.fixtures import shipped_fixtures
from tests.harness import engine_on, hunt
from tests.measure import tables

SEEDS = range(1, 11)
# For each release, the limit in seconds, and each bug's fixtures: one for each front's own copy.
QUARRY = {
    "0.5.2": (
        60,
        {
            "PR 6425: aborts are not reported": ["abort-never-reported"],
            "PR 6425: slots are taken before they are released": ["allocate-before-release"],
        },
    ),
    "0.7.3": (
        60,
        {
            "PR 15296: an idle step drops finished IDs": [
                "idle-step-drops-finished-id",
                "idle-step-drops-finished-id-async",
            ],
            "Issue 9142: `free_seq` is called twice": ["free-called-twice"],
        },
    ),
    "0.6.4.post1": (
        300,
        {
            "PR 10705: multi-step drops finished IDs": [
                "multi-step-drops-finished-id",
                "multi-step-drops-finished-id-async",
            ]
        },
    ),
}


def recogniser(names):
    expected = [shipped_fixtures()[name].expect for name in names]
    return lambda finding: any(map(finding.signature.matches, expected))


def rows_for(version, seconds, bugs):
    quarry = {bug: recogniser(names) for bug, names in bugs.items()}
    with engine_on(version, "cpu") as engine:
        hunts = [hunt(engine, "jamba", seed, inf, quarry, seconds=seconds) for seed in SEEDS]
    for bug in bugs:
        found = [caught[bug] for caught in hunts if bug in caught]
        times = [caught[bug].first_seen_s if bug in caught else inf for caught in hunts]
        most_ops = max((len(finding.trace.ops) for finding in found), default="-")
        spread = [f"{median(times):.1f}", f"{max(times):.1f}"]
        yield [bug, version, seconds, f"{len(found)} of {len(SEEDS)}", *spread, most_ops]


def main():
    header = ["bug", "release", "limit, s", "seeds", "median, s", "slowest, s", "most operations"]
    rows = [row for version, plan in QUARRY.items() for row in rows_for(version, *plan)]
    tables.write("blind", "Finding the reported bugs blind", __doc__, tables.table(header, rows))


if __name__ == "__main__":
    main()
