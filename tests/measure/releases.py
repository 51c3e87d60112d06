"""Write reports/releases.md. Only the cells that it lacks are replayed: those of a new fixture, and
of the newest release. An argument names a fixture or a release, all of whose cells are replayed.
"""

import argparse
import re
import sys
from contextlib import ExitStack
from functools import cache

from conformance.errors import BadInput, SettingsRefused, Unsupported
from conformance.releases.catalog import VERSIONS, release_for
from conformance.run.model_choice import choose_model
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from conformance.versions import in_range
from tests.harness import NEWEST, engine_on
from tests.measure import tables

_METHOD = """Every shipped fixture, replayed on each of these releases. V1 runs on `sim`, unless the
fixture is not sure to show there, and V0 on `cpu`. "yes" means that the fixture's signature
appeared, and "no" that it did not. "-" means that the release lacks, refuses or changes something
that the fixture needs. A "!" marks a cell that contradicts the fixture's stated range. That range,
in the last column, is from the fixture's file."""


def backend_for(release, trace):
    needs_cpu = release.has_v0 or (trace.expect.lack_on("sim") and not release.is_sim_only)
    return "cpu" if needs_cpu else "sim"


def measured_before():
    """For each release, each fixture's cell."""
    lines = re.findall(r"(?m)^\| (.+) \|$", (tables.REPORTS / "releases.md").read_text())
    header, _, *rows = (line.split(" | ") for line in lines)
    return {
        version: {row[0][1:].partition("]")[0]: row[at].strip("*! ") for row in rows}
        for at, version in enumerate(header[1:-1], 1)
    }


def replayed(release, names):
    with ExitStack() as stack:
        engine = cache(lambda backend: stack.enter_context(engine_on(release.version, backend)))

        def cell(trace):
            there = engine(backend_for(release, trace))
            try:
                choose_model(there.build, None, trace.model)
            except BadInput:
                return "-"
            try:
                done = replay(there, trace)
            except (SettingsRefused, Unsupported):
                return "-"
            return "yes" if done.reproduces else "-" if done.altered else "no"

        return {name: cell(shipped_fixtures()[name]) for name in names}


def _row(name, columns):
    ranges = shipped_fixtures()[name].expect.vllm
    row = [f"[{name}](../fixtures/{name}.toml)"]
    for version, cells in columns.items():
        shows = cells[name] == "yes"
        mark = "" if shows == in_range(version, ranges) else " !"
        row.append(f"{'**yes**' if shows else cells[name]}{mark}")
    return [*row, " or ".join(f"`{each}`" for each in ranges)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("again", nargs="*", metavar="FIXTURE|RELEASE")
    again, before, columns = set(parser.parse_args().again), measured_before(), {}
    if others := again - {*VERSIONS, *shipped_fixtures()}:
        parser.error(f"neither a fixture nor a supported release: {', '.join(sorted(others))}")
    for version in (each for each in VERSIONS if each in {*before, *again, NEWEST}):
        kept = {} if version in again else before.get(version, {})
        wanted = [name for name in shipped_fixtures() if name in again or name not in kept]
        columns[version] = kept | replayed(release_for(version), wanted)
    rows = [_row(name, columns) for name in shipped_fixtures()]
    table = tables.table(["fixture", *columns, "stated range"], rows)
    tables.write("releases", "Fixtures by release", _METHOD, table)
    return any(cell.endswith("!") for row in rows for cell in row)


if __name__ == "__main__":
    sys.exit(main())
