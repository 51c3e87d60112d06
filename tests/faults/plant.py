"""Run in the engine's process: undo the last change, and make the one that ARGUMENT names."""

import sys
from pathlib import Path

if __name__ == "__patch__":
    name = globals()["ARGUMENT"]
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.faults import catalog, edits, fixes, fixes_v0, mutants

    del sys.path[0]

    edits.undo_all()
    if name.startswith("fix "):
        for edit in (fixes.FIXES | fixes_v0.V0_FIXES)[name.removeprefix("fix ")].edits:
            edits.apply(edit)
    elif name.startswith("mutant "):
        mutants.apply(mutants.Mutant.named(name))
    elif name in catalog.OTHER_EDITS:
        edits.apply(catalog.OTHER_EDITS[name])
    elif name in catalog.SERVER_FAULTS:
        edits.apply(catalog.SERVER_FAULTS[name][0].edit)
    elif name:
        edits.apply((catalog.FAULTS | catalog.OFFLOADING_FAULTS)[name].edit)
