"""Transitions a second in a `sim` search, beside the first release's. Both run as commands."""

import subprocess
import tempfile
from pathlib import Path

from tests.harness import command_json, python_of
from tests.measure.costs import VERSION

FIRST_RELEASE = "a9d238e"
_PROJECT = Path(__file__).parents[2]
MIXES = {
    "nothing pinned": (),
    "in one process": ("--front=sync", "--engine=tensor_parallel_size=1"),
}


def measure(seconds, seeds):
    """For each mix of engines: the first release's rate, and ours. They take turns."""
    python_of(VERSION)
    with tempfile.TemporaryDirectory() as first:
        source = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=_PROJECT)
        subprocess.run(["tar", "-x"], input=source, cwd=first, check=True)
        rates = {}
        for mix, flags in MIXES.items():
            runs = [
                [_search(at, seconds, seed, flags) for at in (first, _PROJECT)] for seed in seeds
            ]
            rates[mix] = [
                sum(run["transitions"] for run in of_one) / sum(run["seconds"] for run in of_one)
                for of_one in zip(*runs, strict=True)
            ]
        return rates


def _search(source, seconds, seed, flags):
    with tempfile.TemporaryDirectory() as out:
        words = (f"--vllm={VERSION}", "--backend=sim", "--workers=1", "--shrink-time=1s", *flags)
        budget = (f"--time={seconds}", f"--seed={seed}", f"--out={out}")
        # `python -m` takes the package from the folder that it runs in.
        return command_json("fuzz", *words, *budget, cwd=source)[1]
