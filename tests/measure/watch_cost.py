"""One program runs three times, side by side: unwatched, with the default checks, and with
`--checks full`. Each has its core and its worker in its own process. They take turns of a few steps
on one core, so that all meet the same machine, and the first 300 to 500 steps are not counted. As
a request ends, another arrives. Half of the prompts share their opening.
"""

import json
import os
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.harness import COMMAND, NEWEST
from tests.measure import tables
from tests.watched.servers import PROGRAMS

_WAYS = UNWATCHED, SAMPLED, FULL = "unwatched", "sampled", "full"
_LARGE = {"model": "llama", "running": 256, "prompt": 2000, "answer": 512, "max_model_len": 4096}
_LARGE |= {"num_gpu_blocks_override": 50_000, "block_size": 16, "max_num_batched_tokens": 8192}
_ON_CPU = {"model": "nemotron-h", "running": 8, "prompt": 64, "answer": 64, "max_model_len": 256}
_BRIEF = {"model": "nemotron-h", "running": 32, "prompt": 48, "answer": 4, "max_model_len": 128}
_BRIEF |= {"block_size": 4, "max_num_batched_tokens": 1024}


@contextmanager
def running(way, backend, load):
    """Gives a function that has it take so many steps."""
    with TemporaryDirectory() as out:
        words = [*COMMAND, "watch", f"--vllm={NEWEST}", f"--backend={backend}", f"--out={out}"]
        words += [f"--checks={FULL if way == FULL else SAMPLED}", "--", "env"]
        words += ["VLLM_ENABLE_V1_MULTIPROCESSING=0", "VLLM_LOGGING_LEVEL=WARNING"]
        words += ["VLLM_CONFORMANCE_WATCH="] * (way == UNWATCHED)
        words += ["python", str(PROGRAMS / "steady.py"), json.dumps(load)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(words, **pipes) as process:

            def take(steps):
                print(steps, file=process.stdin, flush=True)
                line = next(line for line in process.stdout if line.startswith("cost "))
                return json.loads(line.removeprefix("cost "))

            yield take
            process.communicate()
        result = json.loads(Path(out, "result.json").read_text())
    assert way == UNWATCHED or result["verdict"] == "passed", result


def _side_by_side(backend, load, steps, unseen, turns):
    sums = {way: Counter() for way in _WAYS}
    with ExitStack() as stack:
        takers = {way: stack.enter_context(running(way, backend, load)) for way in _WAYS}
        for turn in range(unseen + turns):
            for way, take in takers.items():
                sums[way].update(cost if (cost := take(steps)) and turn >= unseen else {})
    assert len({each["tokens"] for each in sums.values()}) == 1, sums
    return sums


def _memory():
    sizes, ended = {}, 0
    with running(SAMPLED, "sim", _BRIEF) as take:
        for requests in (10_000, 25_000, 50_000, 100_000):
            while ended < requests:
                ended += (cost := take(20))["ended"]
            sizes[f"{requests:,}"] = f"{cost['bytes'] / 2**20:,.1f}"
    return tables.table(["requests so far", *sizes], [["resident MiB, on `sim`", *sizes.values()]])


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    def row(what, values):
        return [what, *(f"{each:,.2f} ({each / values[0]:.2f}x)" for each in values)]

    steps, turns = 20, 100
    sim = _side_by_side("sim", _LARGE, steps, 25, turns).values()
    cpu = _side_by_side("cpu", _ON_CPU, 4, 75, 400).values()
    rows = [
        row(
            "ms of the core's CPU for a step, on `sim`, with 256 requests and 50,000 blocks",
            [1000 * each["core"] / (steps * turns) for each in sim],
        ),
        row(
            "tokens a second, on `cpu`, with `nemotron-h` and 8 requests",
            [each["tokens"] / each["seconds"] for each in cpu],
        ),
    ]
    sections = tables.table(["measure", *_WAYS], rows), _memory()
    tables.write("watch-cost", "What watching costs", __doc__, *sections)


if __name__ == "__main__":
    main()
