"""Every shipped fixture against the newest release, or the releases that are given as arguments.

V1 runs on `sim`, unless the fixture is not sure to show there, and V0 on `cpu`. "yes" means that
the fixture's signature appeared, and "no" that it did not. "-" means that the release lacks,
refuses or changes something that the fixture needs. A "!" marks a cell that contradicts the
fixture's stated range. That range, in the last column, is from the fixture's file.
"""

import argparse
import hashlib
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

from conformance.errors import SettingsRefused, Unsupported
from conformance.releases.catalog import release_for
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.write import dumps
from conformance.versions import in_range
from tests.harness import NEWEST, engine_on
from tests.measure import tables


def backend_for(release, trace):
    needs_cpu = release.has_v0 or (trace.expect.lack_on("sim") and not release.is_sim_only)
    return "cpu" if needs_cpu else "sim"


def column(release, fixtures):
    with ExitStack() as stack:
        engine = cache(lambda backend: stack.enter_context(engine_on(release.version, backend)))

        def outcome(trace):
            try:
                done = replay(engine(backend_for(release, trace)), trace)
            except (SettingsRefused, Unsupported):
                return "-"
            return "yes" if done.reproduces else "-" if done.altered else "no"

        def kept_as(trace):
            """A cell is run again when anything but the stated range changes."""
            text = dumps(replace(trace, expect=replace(trace.expect, vllm=())))
            return f"cell {release.version} {hashlib.sha256(text.encode()).hexdigest()[:12]}"

        return {name: tables.part(kept_as(t), outcome, t) for name, t in fixtures.items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("versions", nargs="*", default=[NEWEST])
    parser.add_argument("--resume", action="store_true")
    releases, fixtures = list(map(release_for, parser.parse_args().versions)), shipped_fixtures()
    rows = {name: [f"[{name}](../fixtures/{name}.toml)"] for name in fixtures}
    for release in releases:
        for name, cell in column(release, fixtures).items():
            agrees = (cell == "yes") == in_range(release.version, fixtures[name].expect.vllm)
            rows[name].append(f"{'**yes**' if cell == 'yes' else cell}{'' if agrees else ' !'}")
    for name, row in rows.items():
        row.append(" or ".join(f"`{each}`" for each in fixtures[name].expect.vllm))
    header = ["fixture", *(release.version for release in releases), "stated range"]
    tables.write("releases", "Fixtures by release", __doc__, tables.table(header, rows.values()))
    return any(cell.endswith("!") for row in rows.values() for cell in row)


if __name__ == "__main__":
    sys.exit(main())
