"""Latent attention and data parallelism, on stock vLLM. Each search is one shard, on `sim`.

- **Replay.** One short search of two ranks with waves is run again and again with one seed. Two
  runs are alike if they have the same engines and operations, and after each transition the same
  decisions, pools and tokens.
- **Searches.** Each finding that was new is replayed when this report is written. If it is known by
  then, it was traced to vLLM's code and recorded. If it is gone, it was a false alarm that has been
  mended. Time is that of the processor, in all of a search's processes, triage included.
- **vLLM's own fixes.** The candidates were the tests that 0.19.0 to 0.36.0 added in these regions,
  whether or not a search could reach them. One was kept if its harm was a hang, a crash, a lost
  abort, a leak, wrong state, a wrong count or a wrong answer to an operator. Elastic scaling, fault
  tolerance, Ray, kernels and most of tensor parallelism were left out. Each is undone in memory on
  0.36.0. Where its test needs GPUs, the undoing follows the real change but was not confirmed.
  The harms and what was lacking are model-labelled. A hash of the test's name splits them in two.
  One half was collected apart, and read only after this measurement. **The other half was read
  first**, and is not reported. All that are held out are undone at once, and each new finding is
  traced to one of them by replay.
"""

import ctypes
import os
from contextlib import suppress

from conformance.trace.model import LATENT_PRESETS
from tests.harness import NEWEST, as_json, command
from tests.history import hunt, of_half
from tests.measure import http_fixes, parts, replays, soak, tables

_REPLAYS, _REPLAYED = 30, 400
_RANKS = {"data_parallel_size": 2}
# Each one's flags, how many seeds it has, and the transitions for each.
_SEARCHES = {
    "v3": ("--model=deepseek-v3 --backend=sim", 5, 50_000),
    "v3.2": ("--model=deepseek-v3.2", 5, 50_000),
    "ranks": ("--engine=data_parallel_size=2", 5, 50_000),
}
# Each one's backend, its transitions, and what it is held to.
_ON_RANKS = {"pinned": _RANKS, "models": ("deepseek-v3", "nemotron-h", "llama")}
_HUNTS = {
    "ranks": ("sim", 25_000, _ON_RANKS),
    "latent": ("sim", 35_000, {"models": LATENT_PRESETS[:3]}),
    "real ranks": ("cpu", 6_000, _ON_RANKS),
    "real latent": ("cpu", 12_000, {"models": LATENT_PRESETS}),
}
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER, so that the time of killed cores is counted too


def _replayed(seed, times):
    return replays.again_and_again(times, ["deepseek-v3"], "async", seed, _REPLAYED, **_RANKS)


def _searched(name, seed):
    own, _, transitions = _SEARCHES[name]
    flags = [f"--vllm={NEWEST}", f"--seed={seed}", "--workers=1", "--shrink-time=5s", "--json"]
    flags += [f"--transitions={transitions}"]
    flags += [f"--out={tables.REPORTS}/parts/large-engines/{name}-{seed}"]
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)
    before = os.times()
    result = as_json(command("fuzz", *own.split(), *flags, timeout=7200))[1]
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return result | {"core_seconds": sum(os.times()[2:4]) - sum(before[2:4])}


def _hunted(half, name, seed):
    backend, transitions, flags = _HUNTS[name]
    return hunt.shard("fuzz", backend, half, seed, transitions, benchmark="large", **flags)


def _part(kind, *arguments):
    return globals()[f"_{kind}"](*arguments)


def _of_searches(jobs, results):
    by_flags = {
        ("fuzz", f"`{_SEARCHES[name][0]}`", seed, 0): result
        for (name, seed), result in zip(jobs, results, strict=True)
    }
    hours = sum(each["core_seconds"] for each in results) / 3600
    total = sum(each["transitions"] for each in results)
    return (
        f"The searches made {total:,} transitions in {hours:.1f} core-hours.",
        soak.of_searches(by_flags),
        *soak.of_findings({("fuzz", NEWEST, *key[2:]): each for key, each in by_flags.items()}),
    )


def _of_fixes(shards):
    caught = {name: how for shard in shards for name, how in shard["caught"].items()}
    held_out, budget = of_half("report", "large"), sum(each[1] for each in _HUNTS.values())
    unconfirmed = sum(bool(fix.unconfirmed) for fix in held_out)
    return (
        f"In {budget:,} transitions, `fuzz` catches {len(caught)} of the {len(held_out)} fixes "
        f"that are held out, of which {unconfirmed} are unconfirmed.",
        tables.table(http_fixes.COLUMNS, [http_fixes.row(fix, caught) for fix in held_out]),
    )


def main():
    first, folder = parts.seed_and_folder("large-engines")

    def done(kind, jobs):
        return list(parts.on_all_cores(folder, _part, [(kind, *job) for job in jobs]).values())

    names = [name for name, (_, seeds, _) in _SEARCHES.items() for _ in range(seeds)]
    searches = [(name, first + place) for place, name in enumerate(names)]
    halves = done("replayed", [(first, _REPLAYS // 2 - 1), (first, _REPLAYS // 2 + 1)])
    digests = [each for half in halves for each in half["digests"]]
    tables.write(
        "large-engines",
        "Latent attention and data parallelism",
        __doc__,
        f"{max(map(digests.count, digests))} of {len(digests)} runs of "
        f"{halves[0]['transitions']} transitions were alike, with seed {first}.",
        *_of_searches(searches, done("searched", searches)),
        *_of_fixes(done("hunted", [("report", name, first) for name in _HUNTS])),
    )


if __name__ == "__main__":
    main()
