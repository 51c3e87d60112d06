"""Every shipped fixture against every supported release, on the `cpu` backend.

`sim` is used for a fixture that names it alone. "yes" means that the fixture's
signature appeared, and "no" that it did not. "-" means that the release lacks, refuses or changes
something that the fixture needs. A "!" marks a cell that contradicts the fixture's stated range.
"""

import sys

from conformance.engines import SettingsRefused, Unsupported
from conformance.findings import in_range
from conformance.releases.catalog import SUPPORTED
from conformance.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from tests.harness import engine_on
from tests.measure import tables


def outcome(engine, trace):
    try:
        done = replay(engine, trace)
    except (SettingsRefused, Unsupported):
        return "-"
    return "yes" if done.reproduces else "-" if done.altered else "no"


def column(release, fixtures):
    cells = {}
    backends = {
        name: "sim" if trace.expect.backends == ("sim",) and not release.has_v0 else "cpu"
        for name, trace in fixtures.items()
    }
    for backend in set(backends.values()):
        with engine_on(release.version, backend) as engine:
            for name in (name for name in fixtures if backends[name] == backend):
                cells[name] = outcome(engine, fixtures[name])
    return cells


def main():
    fixtures = shipped_fixtures()
    rows = {name: [f"[{name}](../fixtures/{name}.toml)"] for name in fixtures}
    for release in SUPPORTED:
        for name, cell in column(release, fixtures).items():
            agrees = (cell == "yes") == in_range(release.version, fixtures[name].expect.vllm)
            rows[name].append(f"{'**yes**' if cell == 'yes' else cell}{'' if agrees else ' !'}")
    header = ["fixture", *(release.version for release in SUPPORTED)]
    tables.write("releases", "Fixtures by release", __doc__, tables.table(header, rows.values()))
    return any(cell.endswith("!") for row in rows.values() for cell in row)


if __name__ == "__main__":
    sys.exit(main())
