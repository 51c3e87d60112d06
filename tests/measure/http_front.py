"""Everything here runs stock vLLM on `sim`, with `--front http`.

- **Replay.** One short search is run again and again with one seed, each time on new engines. Two
  runs are alike if they have the same engines and operations, and after each transition the same
  decisions, pools, tokens and responses.
- **Speed.** A search of `--model all` on each of the two fronts, side by side on the two cores with
  one seed, and no triage. As in a report's search time, starting engines is left out.
- **False alarms.** `fuzz --model all`, with a seed of its own and one shard for each run. Each
  finding that was new is replayed when this report is written. If it is known by then, it was
  traced to vLLM's code and recorded. If it is gone, it was a false alarm that has been mended.
- **A real server.** Each fixture that was found on this front is exported, and its script sends the
  requests to a stock `vllm serve` on loopback with the `openai` client, ten times. That server
  keeps no order and holds nothing. There is no script for what takes an operator or a send that
  waits, nor for a harm that scripts do not look for.
"""

import re
from tempfile import TemporaryDirectory

from conformance.trace.fixtures import shipped_fixtures
from tests.harness import NEWEST, as_json, command, engine_on
from tests.measure import parts, replays, soak, tables

_REPLAYS, _REPLAYED = 30, 500
_TIMED, _SEARCHES, _SEARCHED = 15_000, 2, 250_000
_FLAGS = f"--vllm={NEWEST}", "--backend=sim"


def _replayed(seed, times):
    return replays.again_and_again(times, ["llama"], "http", seed, _REPLAYED)


def _timed(seed, front):
    with engine_on(NEWEST, "sim") as engine:
        result = replays.NoTriage(engine, engine.build.presets, front, seed, _TIMED).run()
    return result.transitions / result.seconds


def _searched(seed, transitions):
    flags = ["--model=all", "--front=http", f"--seed={seed}", "--workers=1", "--shrink-time=5s"]
    flags += [f"--transitions={transitions}", f"--out={tables.REPORTS}/parts/http-front/{seed}"]
    return as_json(command("fuzz", *_FLAGS, *flags, "--json", timeout=7200))[1]


def _exported(name):
    with TemporaryDirectory() as folder:
        said = command("export", name, *_FLAGS, f"--out={folder}").stdout
    tries = re.search(r"(?m)in \d+ of \d+ tries$|CANNOT TELL.*", said)
    return tries[0] if tries else "no script"


def _part(kind, *arguments):
    return globals()[f"_{kind}"](*arguments)


def main():
    seed, folder = parts.seed_and_folder("http-front")

    def done(kind, jobs):
        return list(parts.on_all_cores(folder, _part, [(kind, *job) for job in jobs]).values())

    seeds = range(seed, seed + _SEARCHES)
    results = done("searched", [(each, _SEARCHED) for each in seeds])
    searches = {
        ("fuzz", NEWEST, *each, 0): result for *each, result in zip(seeds, results, strict=True)
    }
    on_http, on_async = done("timed", [(seed, "http"), (seed, "async")])
    halves = done("replayed", [(seed, _REPLAYS // 2 - 1), (seed, _REPLAYS // 2 + 1)])
    digests = [each for half in halves for each in half["digests"]]
    names = [name for name, trace in shipped_fixtures().items() if trace.front == "http"]
    tries = zip(names, done("exported", zip(names)), strict=True)
    figures = [
        [
            f"runs of {halves[0]['transitions']} transitions that were alike",
            f"{max(map(digests.count, digests))} of {len(digests)}",
        ],
        ["transitions a second, http front", f"{on_http:.0f}"],
        ["transitions a second, async front", f"{on_async:.0f}"],
        ["the one over the other", f"{on_http / on_async:.2f}"],
    ]
    tables.write(
        "http-front",
        "The http front",
        __doc__,
        tables.table(["measure", f"with seed {seed}"], figures),
        soak.of_searches(searches),
        *soak.of_findings(searches),
        tables.table(
            ["fixture", "on a real server"], [[f"[{n}](../fixtures/{n}.toml)", t] for n, t in tries]
        ),
    )


if __name__ == "__main__":
    main()
