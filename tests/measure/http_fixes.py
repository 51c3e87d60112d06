"""Each fix below is one that vLLM made from 0.20.0 to 0.36.0, in `vllm/entrypoints`, the renderers
or `AsyncLLM`. The candidates were the tests that those releases added there, taken in the order of
a hash of their names, whether or not a search could reach them. One was kept if its harm met a
client of a text, image or embedding model, and was a lost abort, a leak, a hang, a 5xx, a wrong
ending, a stream that does not add up, a wrong count, or state that goes wrong between requests.
Speech, the launchers, the wording of errors and one model family's own parser were left out. A fix
counts only if vLLM's own test fails once the fix is undone in memory on 0.36.0, and passes
otherwise. Which tests came with a fix, the harms and what was lacking are model-labelled.

A hash of the test's name splits the fixes up to 0.30.0 in two. One half is held out: it was
collected apart, and read only after this measurement, to say what was lacking. **The search was
tuned on the other half, and on all the later fixes.**

A search has all of one set undone at once, `--front http --model all --backend sim`, and two shards
that share the budget. A new finding is traced to one fix by replay, and must not be new on stock
vLLM. That fix is then put back, and the search goes on.
"""

from tests.history import hunt, of_half
from tests.measure import parts, tables

_BUDGET, _SHARDS = 60_000, 2
_HALVES = {"report": "held-out fixes", "tune": "fixes tuned on"}


def _shard(half, seed, transitions):
    return hunt.shard("fuzz", "sim", half, seed, transitions, front="http")


def _each_fix(half, caught):
    rows = [
        [
            f"[{fix.fixed_in}](../tests/history/fixes/{fix.name}.toml)",
            " ".join(fix.harm.split()),
            f"`{caught[fix.name]['as']}`" if fix.name in caught else "missed",
            "" if fix.name in caught else fix.lacking or "not yet read",
        ]
        for fix in of_half(half, are_served=True)
    ]
    header = ["fixed in", "harm", "caught as", "what was lacking"]
    return f"## The {_HALVES[half]}\n\n{tables.table(header, rows)}"


def main():
    first, folder = parts.seed_and_folder("http-fixes")
    seeds = range(first, first + _SHARDS)
    jobs = [(half, seed, _BUDGET // _SHARDS) for half in _HALVES for seed in seeds]
    caught = {half: {} for half in _HALVES}
    for (half, *_), shard in parts.on_all_cores(folder, _shard, jobs).items():
        caught[half] |= shard["caught"]
    sizes = {half: len(of_half(half, are_served=True)) for half in _HALVES}
    shares = [
        f"{len(caught[h])} of {n} ({100 * len(caught[h]) / n:.0f}%)" for h, n in sizes.items()
    ]
    tables.write(
        "http-fixes",
        "vLLM's own fixes to its server, undone",
        __doc__,
        tables.table(
            ["caught by", *_HALVES.values()], [[f"`fuzz`, {_BUDGET:,} transitions", *shares]]
        ),
        f"The shards' seeds are {' and '.join(map(str, seeds))}.",
        *(_each_fix(half, caught[half]) for half in _HALVES),
    )


if __name__ == "__main__":
    main()
