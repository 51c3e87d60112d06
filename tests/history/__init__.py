"""Real fixes from vLLM's history, each of which can be undone in memory on one release.

A file in `fixes/` is named after the test of vLLM's that came with the fix. Nobody chooses that
name, so nobody chooses the half that its hash puts it in.
"""

import tomllib
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from conformance.patching.edits import Changes, Edit

RELEASE = "0.36.0"
UNDONE = Changes()
# Only some of a search's engines reach these areas, so they are measured apart.
_OWN_BENCHMARKS = {"http": "http", "data parallelism": "large", "latent attention": "large"}


class Fix(NamedTuple):
    name: str
    harm: str  # what a user met before the fix
    area: str
    fixed_in: str
    test: str  # in RELEASE's source distribution, if one came with it
    undoing: tuple[Edit, ...]
    lacking: str = ""  # in our search, if it misses this
    unconfirmed: str = ""  # why its test was not seen to fail
    was_read: bool = False  # before the search was last changed for its area

    @property
    def benchmark(self):
        return _OWN_BENCHMARKS.get(self.area, "history")

    @property
    def half(self):
        # Each collection was held out whole, until it was read.
        if self.benchmark == "large":
            return "tune" if self.was_read else "report"
        # The server's later fixes were all read, after a first design had been measured on them.
        if self.area == "http" and Version(self.fixed_in) > Version("0.30.0"):
            return "tune"
        return ("tune", "report")[sha256(self.name.encode()).digest()[0] % 2]


def of_half(half, benchmark):
    return [fix for fix in fixes().values() if (fix.half, fix.benchmark) == (half, benchmark)]


@cache
def fixes():
    found = {}
    for path in sorted(Path(__file__).with_name("fixes").glob("*.toml")):
        keys = tomllib.loads(path.read_text("utf-8"))
        undoing = tuple(Edit(**each) for each in keys.pop("undo"))
        found[path.stem] = Fix(path.stem, undoing=undoing, **keys)
    return found
