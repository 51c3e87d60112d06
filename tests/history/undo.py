"""Run in the engine's process: undo the fixes that ARGUMENT names, with commas between.

VLLM_CONFORMANCE_PATCH=tests/history/undo.py::NAME vllm-conformance fuzz --vllm 0.36.0
"""

import sys
from pathlib import Path

if __name__ == "__patch__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests import history

    del sys.path[0]

    history.UNDONE.undo()
    for name in filter(None, globals()["ARGUMENT"].split(",")):
        history.UNDONE.apply(history.fixes()[name].undoing)
