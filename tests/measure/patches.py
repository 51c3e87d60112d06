"""Fixes for the bugs that give an HTTP client wrong output in vLLM 0.36.0, as diffs in `patches/`,
which `git apply` takes. They are model-written. None has run on a GPU or under vLLM's own tests, or
been sent to vLLM.

All are applied to a copy of the release's source, and each one's fixture is replayed there on
`cpu`. It passes if it has no finding at all.
"""

import tempfile
from pathlib import Path

from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from tests import trees
from tests.harness import NEWEST, engine_on
from tests.measure import tables

DIFFS = sorted((tables.REPORTS / "patches").glob("*.diff"))


def _row(engine, diff):
    findings = replay(engine, shipped_fixtures()[diff.stem]).result.findings
    return [f"[{diff.stem}](patches/{diff.name})", "**fails**" if findings else "passes"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        tree = trees.copy_of(NEWEST, Path(folder, "tree"))
        trees.git(tree, "apply", *DIFFS)
        with engine_on(NEWEST, "cpu", tree=tree, tree_version=NEWEST) as engine:
            rows = [_row(engine, diff) for diff in DIFFS]
    tables.write("patches", "Patches", __doc__, tables.table(["diff", "its fixture"], rows))


if __name__ == "__main__":
    main()
