"""The `gpu` backend in float16, on vLLM's own CUDA platform class with the stand-in kernels. vLLM
applies CUDA's rules and takes its branches, but nothing ran on a device, was compiled or was
captured. The runs shared the cores with other work, so their counts say nothing of a GPU's speed.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import paper_cuda
from tests.harness import NEWEST, command
from tests.measure import tables
from tests.measure.campaigns import covering
from tests.test_suite import suite

_SEARCHES = {"jamba": "0.34.0", "mamba": "0.34.0", "mamba2": NEWEST, "nemotron-h": NEWEST}


def _suite_row(version):
    with tempfile.TemporaryDirectory() as name:
        environment = paper_cuda.environment(version, folder := Path(name))
        done, outcomes = suite(folder, f"--vllm-release={version}", budget="", **environment)
        print(done.stdout, file=sys.stderr)
        counts = [outcomes[each] for each in ("passed", "pytest.xfail", "pytest.skip")]
        engines = len(paper_cuda.starts(folder))
        return [version, done.returncode, *counts, engines, paper_cuda.processes(folder)]


def _search_row(model):
    out, version = tables.PARTS / f"paper-{model}", _SEARCHES[model]
    flags = [f"--vllm={version}", f"--model={model}", "--backend=gpu", "--time=10m", "--seed=1"]
    with tempfile.TemporaryDirectory() as folder:
        environment = paper_cuda.environment(version, Path(folder))
        done = command("fuzz", *flags, f"--out={out}", env=environment, timeout=3000)
    result = json.loads((out / "result.json").read_text())
    new = [finding["trace"] for finding in result["findings"] if not finding["known"]]
    counts = [f"{result['transitions']:,}", result["reached"].get("outputs compared", 0)]
    known = len(result["findings"]) - len(new)
    return [
        model,
        version,
        done.returncode,
        *counts,
        known,
        covering(result | {"backend": "cpu"}, new),
    ]


def suite_row(version):
    return tables.part(f"paper suite {version}", _suite_row, version)


def search_row(model):
    return tables.part(f"paper search {model}", _search_row, model)


def main():
    with ThreadPoolExecutor(len(_SEARCHES)) as pool:
        searches = list(pool.map(search_row, _SEARCHES))
    tables.write(
        "paper",
        "The `gpu` backend, on paper",
        __doc__,
        "## The pytest suite, with its defaults and one worker",
        tables.table(
            [
                "vLLM",
                "exit status",
                "passed",
                "expected failures",
                "skipped",
                "engines",
                "in processes",
            ],
            map(suite_row, ("0.34.0", NEWEST)),
        ),
        "## Ten minutes of `fuzz`",
        tables.table(
            ["model", "vLLM", "exit status", "transitions", "outputs compared", "known", "new"],
            searches,
        ),
    )


if __name__ == "__main__":
    sys.exit(main())
