"""Print what each compound rule of the state machine adds to a search of the tuning half of vLLM's
undone fixes. A rule that gains less than a tenth in both columns goes.

There are 16 searches on `sim`, each of 25,000 transitions and with a seed of its own. Each rule is
in eight of them, and any two are together in four, so the other rules cancel out. A real bug is an
undone fix that was caught, or a signature of a known bug that is open in that release.
"""

from statistics import mean, stdev

from hypothesis.stateful import RULE_MARKER

from conformance.search.machine import Lifecycle
from tests.history import hunt
from tests.measure import parts, tables

_SEARCHES, _TRANSITIONS = 16, 25_000
# The four of a request's life, and those without which some operation or field would never be made.
_NOT_COMPOUND = {
    *("add", "step", "abort", "finish", "give_up_late", "burst"),
    *("converse", "transfer", "interrupt", "call_methods", "change_adapters", "reset_prefix_cache"),
}
_RULES = [
    name
    for name, member in vars(Lifecycle).items()
    if hasattr(member, RULE_MARKER) and name not in _NOT_COMPOUND
]


def _has(search, rule):
    """By a Hadamard matrix, whose columns are orthogonal."""
    return (search & (1 + _RULES.index(rule))).bit_count() % 2 == 0


def _search(search, seed):
    without = {rule: None for rule in _RULES if not _has(search, rule)}
    return hunt.shard(
        "fuzz", "sim", "tune", seed, _TRANSITIONS, type("Some", (Lifecycle,), without)
    )


def _gain(counts, rule):
    own, others = ([n for at, n in enumerate(counts) if _has(at, rule) == has] for has in (1, 0))
    return f"{100 * (mean(own) / mean(others) - 1):+.0f}%"


def main():
    assert len(_RULES) < _SEARCHES
    seed, folder = parts.seed_and_folder("rules")
    jobs = [(search, seed + search) for search in range(_SEARCHES)]
    runs = parts.on_all_cores(folder, _search, jobs).values()
    columns = {
        "undone fixes": [len(run["caught"]) for run in runs],
        "all real bugs": [len(run["caught"]) + len(run["known"]) for run in runs],
    }
    rows = [[f"`{rule}`", *(_gain(each, rule) for each in columns.values())] for rule in _RULES]
    # Of the difference between two means of eight.
    errors = (f"{100 * stdev(each) / 2 / mean(each):.0f}%" for each in columns.values())
    rows += [["standard error", *errors]]
    rows += [["mean of a search", *(f"{mean(each):.1f}" for each in columns.values())]]
    print(tables.table(["gain of", *columns], rows))


if __name__ == "__main__":
    main()
