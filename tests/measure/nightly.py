"""Each row runs the `fuzz` command itself, with `--backend sim` on vLLM 0.35.0 but for the kills.

Each kill is a SIGKILL, in turn of the command alone and of its process group, 1 to 15 s after its
start. All twenty runs search vLLM 0.5.2 with `--no-known`, into one folder. A finding counts as
reported once the command has printed it. Memory is the greatest sum of the proportional set sizes
of all the campaign's processes, read every 5 s. Each worker draws its own settings, whose costs
differ, so the ratio of two workers to one may pass 2. Only those two runs had the machine alone.
"""

import json
import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil

from conformance.campaign.folder import Folder
from tests.harness import command_json
from tests.measure import tables
from tests.processes import running, wait_for

SIM = ("fuzz", "--vllm=0.35.0", "--backend=sim")


def transitions(workers):
    with tempfile.TemporaryDirectory() as folder:
        flags = (f"--workers={workers}", "--time=45s", "--seed=1", f"--out={folder}")
        return command_json(*SIM, *flags)[1]["transitions"]


def kills():
    """How many findings were reported, how many of those were lost, and the processes left."""
    random, reported, lost, left = Random(0), set(), set(), 0
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        words = ("fuzz", "--vllm=0.5.2", "--backend=cpu", "--no-known", "--time=1h", "--workers=1")
        for number in range(20):
            flags = (f"--out={out}", "--shrink-time=1s")
            with running(*words, *flags, log=Path(scratch, "log"), TMPDIR=scratch) as fuzz:
                time.sleep(random.uniform(1, 15))
                assert fuzz.members() and fuzz.process.poll() is None, fuzz.output
                (os.killpg if number % 2 else os.kill)(fuzz.process.pid, signal.SIGKILL)
                with suppress(AssertionError):
                    wait_for(lambda fuzz=fuzz: not fuzz.members(), seconds=20)
                left += len(fuzz.members())
                lines = fuzz.output.splitlines()
            reported |= {line for line in lines if line.startswith("Found ")}
            kept = (trace.expect for _, trace in Folder(out).open())
            lost |= reported - {f"Found {e.invariant}: {e.kind}; {e.cause}" for e in kept}
    return len(reported), len(lost), left


def hour():
    """Megabytes by the second."""
    samples = []
    shutil.rmtree(tables.PARTS / "hour", ignore_errors=True)
    flags = ("--workers=1", "--model=all", "--time=1h", f"--out={tables.PARTS / 'hour'}")
    with running(*SIM, *flags, log=tables.PARTS / "hour.log") as fuzz:
        began = time.monotonic()
        while fuzz.process.poll() is None:
            with suppress(psutil.Error):
                top = psutil.Process(fuzz.process.pid)
                sizes = [p.memory_full_info().pss for p in (top, *top.children(recursive=True))]
                samples.append((time.monotonic() - began, sum(sizes) / 1e6))
            time.sleep(5)
    assert json.loads((tables.PARTS / "hour/result.json").read_text())["seconds"] >= 3600
    return samples


def main():
    one, two = (tables.part(f"workers-{n}", transitions, n) for n in (1, 2))
    reported, lost, left = tables.part("kills", kills)
    samples = tables.part("memory", hour)
    early = max(size for second, size in samples if 600 <= second < 1200)
    late = max(size for second, size in samples if second >= samples[-1][0] - 600)
    rows = [
        [
            "transitions in 45 s: two workers over one",
            f"{two:,} / {one:,} = {two / one:.2f}x",
            "at least 1.7x",
        ],
        ["reported findings lost to twenty kills", f"{lost} of {reported}", "none"],
        ["processes alive 20 s after a kill", left, "none"],
        [
            "memory in an hour: the last ten minutes over the second ten",
            f"{late:,.0f} MB / {early:,.0f} MB = {late / early:.2f}x",
            "at most 1.2x",
        ],
    ]
    tables.write(
        "nightly", "Campaigns", __doc__, tables.table(["measure", "result", "target"], rows)
    )


if __name__ == "__main__":
    main()
