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
tuned on the other half, and on all the later fixes**, so those are not reported.

A search has all that are held out undone at once, `--front http --model all --backend sim`, and two
shards that share the budget. A new finding is traced to one fix by replay, and must not be new on
stock vLLM. That fix is then put back, and the search goes on.
"""

from tests.history import hunt, of_half
from tests.measure import parts, tables

_BUDGET, _SHARDS = 60_000, 2
COLUMNS = ["fixed in", "harm", "caught as", "what was lacking"]


def _shard(half, seed, transitions):
    return hunt.shard("fuzz", "sim", half, seed, transitions, benchmark="http", front="http")


def row(fix, caught):
    return [
        f"[{fix.fixed_in}](../tests/history/fixes/{fix.name}.toml)",
        " ".join(fix.harm.split()),
        f"`{caught[fix.name]['as']}`" if fix.name in caught else "missed",
        "" if fix.name in caught else fix.lacking or "not yet read",
    ]


def main():
    first, folder = parts.seed_and_folder("http-fixes")
    seeds = range(first, first + _SHARDS)
    jobs = [("report", seed, _BUDGET // _SHARDS) for seed in seeds]
    caught, held_out = {}, of_half("report", "http")
    for shard in parts.on_all_cores(folder, _shard, jobs).values():
        caught |= shard["caught"]
    tables.write(
        "http-fixes",
        "vLLM's own fixes to its server, undone",
        __doc__,
        f"In {_BUDGET:,} transitions, with the seeds {' and '.join(map(str, seeds))}, `fuzz` "
        f"catches {len(caught)} of the {len(held_out)} that are held out "
        f"({100 * len(caught) / len(held_out):.0f}%).",
        tables.table(
            COLUMNS,
            [row(fix, caught) for fix in held_out],
        ),
    )


if __name__ == "__main__":
    main()
