"""Run in the engine's process: undo the last change, and make the one that ARGUMENT names."""

import sys
from pathlib import Path

if __name__ == "__patch__":
    name = globals()["ARGUMENT"]
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.faults import catalog

    del sys.path[0]

    catalog.PLANTED.undo()
    if name:
        catalog.plant(name)
