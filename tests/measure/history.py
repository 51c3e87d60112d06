"""Each fix below is one that vLLM made after 0.30.0, up to 0.36.0, in its request, cache, connector
or output code. The candidates were the tests that those releases added, taken in the order of a
hash of their names, whether or not a search could reach them. A fix counts only if vLLM's own test
fails once the fix is undone in memory on 0.36.0, and passes otherwise. That takes a test that runs
with no GPU, so fixes to kernels are absent.

A hash of the test's name splits the fixes in two. **The search was tuned on the tuning half.** Of
the other half, the tuning saw some tests' names, and that one fix is in MoRIIO's worker. Those
fixes were read only after this measurement, to say what was lacking. Harms and what was lacking
are model-labelled.

A search has all of one half undone at once, `--model all`, and two shards that share the budget.
A new finding or a difference is traced to one fix by replay, and must not show on stock vLLM. That
fix is then put back, and the search goes on. A fix that cannot be undone here is a miss.
"""

from conformance.findings.results import COMBINATIONS
from tests.history import hunt, of_half
from tests.measure import parts, tables

_BUDGETS = {"sim": 120_000, "cpu": 36_000}
_HALVES = {"report": "held-out half", "tune": "tuning half"}
_SEARCHES = (("fuzz", "sim"), ("fuzz", "cpu"), ("diff", "sim"))
_SHARDS = 2


def _of(half):
    return of_half(half, "history")


def _share(part, whole):
    return f"{part} of {whole} ({100 * part / whole:.0f}%)"


def _headline(caught):
    def cell(half, searches):
        if not (runs := [caught[*each, half] for each in searches if (*each, half) in caught]):
            return "not run"
        return _share(len(set().union(*runs)), len(_of(half)))

    def row(what, *searches):
        return [what, *(cell(half, searches) for half in _HALVES)]

    rows = [row(f"`{k}` on `{b}`, {_BUDGETS[b]:,} transitions", (k, b)) for k, b in _SEARCHES]
    return tables.table(["caught by", *_HALVES.values()], [*rows, row("any of these", *_SEARCHES)])


def _combinations(runs):
    met = {tuple(each) for run in runs for each in run["together"]}
    shares = [
        f"{_share(sum(len(each) == size for each in met), runs[0]['combinations'][name][1])} {name}"
        for size, name in COMBINATIONS.items()
    ]
    return (
        f"In the held-out half's `fuzz` on `sim`, {' and '.join(shares)} of features were at work "
        "in one example."
    )


def _each_fix(caught, half):
    rows = []
    for fix in _of(half):
        found = [each for each in _SEARCHES if fix.name in caught.get((*each, half), ())]
        by = [f"`{kind}` on `{backend}`" for kind, backend in found]
        is_found = any(kind == "fuzz" for kind, _ in found)
        link = f"[{fix.fixed_in}](../tests/history/fixes/{fix.name}.toml)"
        lacking = "" if is_found else fix.lacking or "not yet read"
        rows.append([link, " ".join(fix.harm.split()), ", ".join(by) or "none", lacking])
    header = ["fixed in", "harm", "caught by", "what `fuzz` lacked"]
    return f"## The {_HALVES[half]}\n\n{tables.table(header, rows)}"


def main():
    first, folder = parts.seed_and_folder("history")
    seeds = range(first, first + _SHARDS)
    jobs = {
        (kind, backend, half): [
            (kind, backend, half, seed, _BUDGETS[backend] // _SHARDS) for seed in seeds
        ]
        for kind, backend in _SEARCHES
        for half in _HALVES
        if (backend, half) != ("cpu", "tune")
    }
    done = parts.on_all_cores(folder, hunt.shard, [job for own in jobs.values() for job in own])
    caught = {key: {n for job in own for n in done[job]["caught"]} for key, own in jobs.items()}
    tables.write(
        "history",
        "vLLM's own fixes, undone",
        __doc__,
        _headline(caught),
        f"The shards' seeds are {' and '.join(map(str, seeds))}. "
        + _combinations([done[job] for job in jobs["fuzz", "sim", "report"]]),
        *(_each_fix(caught, half) for half in _HALVES),
    )


if __name__ == "__main__":
    main()
