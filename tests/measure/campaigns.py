"""A hunt on vLLM 0.35.0, over every preset, shape and connector. It is made of parts that take
turns, each one run of `fuzz --workers=1 --model=all --time=8m` with a seed of its own and the
flags shown. They shared the cores with other work, and core-minutes are the processor time that
they got, triage included. The trace of each finding that a part called new is replayed, and
listed under the fixture that now covers it.
"""

import argparse
import json
import os
import shutil
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from itertools import count

from conformance.findings.results import CORE_SITUATIONS
from tests.harness import command, command_json
from tests.measure import tables

_EVERY_PART = ("fuzz", "--vllm=0.35.0", "--workers=1", "--model=all")
_CONNECTOR = '--engine=kv_transfer_config={{"kv_connector":"{}"}}'.format
_OFFLOADING = "--engine=kv_offloading_size=0.00025 --engine=enable_prefix_caching=true"
KINDS = {
    "sim": "--backend=sim",
    "cpu": "--backend=cpu",
    "offloading": f"--backend=sim {_OFFLOADING}",
    "async": "--backend=sim --front=async",
    "nixl pull": f"--backend=sim {_CONNECTOR('NixlConnector')}",
    "pipeline": "--backend=sim --engine=pipeline_parallel_size=2 --model=llama,gemma3,nemotron-h",
    "scripted": f"--backend=sim {_CONNECTOR('ScriptedConnector')}",
    "offloading on cpu": f"--backend=cpu {_OFFLOADING}",
    "nixl push": f"--backend=sim {_CONNECTOR('NixlPushConnector')}",
    "tensor": "--backend=sim --engine=tensor_parallel_size=2",
}
_FIRST_SEED, _LAST_MINUTES = 1000, 60


def _kind_of(number):
    return list(KINDS)[number % len(KINDS)]


def _run(number):
    shutil.rmtree(folder := tables.PARTS / f"hunt-{number}", ignore_errors=True)
    flags = (*KINDS[_kind_of(number)].split(), f"--seed={_FIRST_SEED + number}", f"--out={folder}")
    done = command(*_EVERY_PART, "--time=8m", "--shrink-time=20s", *flags, timeout=3600)
    assert done.returncode in (0, 1, 3), done.stderr
    times = os.times()
    minutes = (times.children_user + times.children_system) / 60
    return json.loads((folder / "result.json").read_text()), minutes


def hunt(minutes):
    """Each part's kind, result and core-minutes, in their order."""
    numbers, running, done = count(), {}, {}
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        while True:
            while len(running) < 2 and sum(each[2] for each in done.values()) < minutes:
                number = next(numbers)
                running[pool.submit(tables.part, f"hunt {number}", _run, number)] = number
            if not running:
                return [done[number] for number in sorted(done)]
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number = running.pop(future)
                done[number] = (_kind_of(number), *future.result())


def covering(result, traces):
    return _listed([_covers(result, traces)])


def _new_in(result):
    return _covers(result, [each["trace"] for each in result["findings"] if not each["known"]])


def _covers(result, traces):
    if not traces:
        return []
    flags = [f"--vllm={result['vllm']}", f"--backend={result['backend']}"]
    replays = command_json("replay", *traces, *flags)[1]["replays"]
    return [
        (each["findings"][0]["known_as"] or "**no fixture**")
        if each["findings"]
        else "a false alarm, mended"
        for each in replays
    ]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=int, default=240, help="core-minutes to hunt for")
    parser.add_argument("--resume", action="store_true")
    parts = [(*part, _new_in(part[1])) for part in hunt(parser.parse_args().minutes)]
    summary, reach = [], []
    for kind, flags in KINDS.items():
        if not (own := [part[1:] for part in parts if part[0] == kind]):
            continue
        results, minutes, new = zip(*own, strict=True)
        known = {each["known_as"] for r in results for each in r["findings"] if each["known"]}
        counts = [round(sum(minutes)), f"{sum(r['transitions'] for r in results):,}", len(known)]
        summary.append([kind, f"`{flags}`", len(own), *counts, _listed(new)])
        reach.append([kind, *(sum(r["reached"][s] for r in results) for s in CORE_SITUATIONS)])
    last = []
    while len(last) < len(parts) and sum(part[2] for part in last) < _LAST_MINUTES:
        last = parts[-len(last) - 1 :]
    header = ["kind", "flags", "parts", "core-minutes", "transitions", "known", "new"]
    tables.write(
        "campaigns",
        "The hunt",
        __doc__,
        f"In all, {sum(part[2] for part in parts):.0f} core-minutes. New in the last "
        f"{sum(part[2] for part in last):.0f}: {_listed(part[3] for part in last)}.",
        f"Parts that a fault of ours cut short: {sum(bool(part[1]['problem']) for part in parts)}.",
        tables.table(header, summary),
        "## How often each situation was reached",
        tables.table(["kind", *CORE_SITUATIONS], reach),
    )


def _listed(groups):
    return ", ".join(sorted({name for group in groups for name in group})) or "none"


if __name__ == "__main__":
    main()
