"""Latent attention and data parallelism, on stock vLLM. Each search is one shard.

- **Replay.** One short search of two ranks with waves is run again and again on `sim`, with one
  seed. Two runs are alike if they have the same engines and operations, and after each transition
  the same decisions, pools and tokens.
- **Searches.** Each finding that was new is replayed when this report is written. If it is known by
  then, it was traced to vLLM's code and recorded. If it is gone, it was a false alarm that has been
  mended. Time is that of the processor, in all of a search's processes, triage included.
  Seed 553 was run twice: the first run met a known bug that did not replay, and was incomplete.
- **vLLM's own fixes.** Candidates came from the tests and the source that releases changed in these
  regions, whether or not a search could reach them. One was kept if its harm was a hang, a crash, a
  lost abort, a leak, wrong state, a wrong count or a wrong answer to an operator. Elastic scaling,
  fault tolerance, Ray, kernels and most of tensor parallelism were left out. Each is undone in
  memory on 0.36.0. One is unconfirmed if no test of vLLM's was seen to fail with it undone. The
  harms and what was lacking are model-labelled. **The search was tuned on two earlier
  collections**, of which it had caught 3 of 6 and 3 of 16 while they were held out. A model that
  had not read the search made a third, which was read only after this measurement. All of those are
  undone at once, and each new finding is traced to one of them by replay. The budget is half of the
  history benchmark's on `sim`, and half of that benchmark's on `cpu`.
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
    "kimi": ("--model=kimi-linear --model=kimi-k3", 1, 50_000),
    "cpu": (f"--backend=cpu --model={' --model='.join(LATENT_PRESETS)}", 1, 8_000),
}
# Each one's backend, its transitions, and what it is held to.
_ON_RANKS = {"pinned": _RANKS, "models": ("deepseek-v3", "nemotron-h", "llama")}
_HUNTS = {
    "ranks": ("sim", 25_000, _ON_RANKS),
    "latent": ("sim", 35_000, {"models": LATENT_PRESETS[:3]}),
    "cpu-ranks": ("cpu", 6_000, _ON_RANKS),
    "cpu-latent": ("cpu", 12_000, {"models": LATENT_PRESETS}),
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
    held_out = of_half("report", "large")
    on_sim, on_cpu = (sum(n for on, n, _ in _HUNTS.values() if on == b) for b in ("sim", "cpu"))
    unconfirmed = sum(bool(fix.unconfirmed) for fix in held_out)
    return (
        f"In {on_sim:,} transitions on `sim` and {on_cpu:,} on `cpu`, `fuzz` catches {len(caught)} "
        f"of the {len(held_out)} fixes that are held out, of which {unconfirmed} are unconfirmed.",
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
