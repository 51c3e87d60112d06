"""Fixes for the five most harmful bugs that are open in vLLM 0.35.0, as diffs in `patches/`, which
`git apply` takes. They are model-written, and none has run on a GPU or been sent to vLLM.

Each fixture is replayed on `cpu`, on a copy of the release's source with its own diff alone. The
searches and vLLM's tests then run with all five diffs together. vLLM's `tests/v1/core` run with a
stand-in device and stand-in configs, so some fail with no diff too. They do not run the model
runner or the pooler, which three of the diffs change.
"""

import argparse
import tempfile
from pathlib import Path

from tests import trees
from tests.harness import command_json
from tests.measure import fresh_faults, tables

VERSION = "0.35.0"
DIFFS = sorted((tables.REPORTS / "patches").glob("*.diff"))
_SEARCHES = {
    "every setting drawn": "--backend=cpu --model=all",
    "offloading with synchronous loads, by priority": "--backend=cpu --model=nemotron-h "
    "--engine=scheduling_policy=priority --engine=kv_offloading_size=0.001 "
    "--engine=enable_prefix_caching=true "
    '--engine=kv_transfer_config={"kv_connector_extra_config":{"sync_load_budget_bytes":1000000000}}',
}


def _replayed(tree, diff):
    trees.git(tree, "apply", diff)
    status, _ = command_json("replay", diff.stem, f"--vllm={tree}", "--backend=cpu")
    trees.git(tree, "apply", "--reverse", diff)
    return "passes" if status == 0 else "**fails**"


def _searched(tree, flags, out):
    builds = (f"--vllm={tree}", f"--baseline={VERSION}", "--workers=1", f"--out={out}")
    _, result = command_json("fuzz", *builds, "--transitions=5000", "--seed=1", *flags.split())
    new = [each["cause"] for each in result["findings"] if each.get("status") == "introduced"]
    cells = (", ".join(each) or "none" for each in (new, result["fixed"]))
    return [f"{result['transitions']:,}", result["verdict"], *cells]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source", help=f"the source of vLLM {VERSION}, with its tests")
    parser.add_argument("--resume", action="store_true")
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory() as folder:
        tree = trees.copy_of(VERSION, Path(folder, "tree"))
        fixtures = [
            [f"[{d.stem}](patches/{d.name})", tables.part(f"patch {d.stem}", _replayed, tree, d)]
            for d in DIFFS
        ]
        trees.git(tree, "apply", *DIFFS)
        searches = [
            [
                name,
                *tables.part(f"patch {name}", _searched, tree, flags, tables.PARTS / f"patch-{at}"),
            ]
            for at, (name, flags) in enumerate(_SEARCHES.items())
        ]
        before, after = (
            tables.part(f"patch tests {name}", fresh_faults.by_their_tests, [], source, each)
            for name, each in (("before", ""), ("after", tree))
        )
    broken = sorted(set(before["passed"]) - set(after["passed"]))
    tables.write(
        "patches",
        "Patches",
        __doc__,
        tables.table(["diff", "its fixture"], fixtures),
        tables.table(
            ["search against the release", "transitions", "verdict", "introduced", "fixed"],
            searches,
        ),
        f"Of {before['collected']:,} tests in `tests/v1/core`, {before['passing']:,} pass on the "
        f"release and {after['passing']:,} with the diffs. Broken: {', '.join(broken) or 'none'}.",
    )


if __name__ == "__main__":
    main()
