"""What every process of an engine must have done, be it forked or spawned.

A forked process has it in memory. A spawned one, as on a GPU, reads it from the environment.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conformance.drive import loader
from conformance.patching.edits import Changes, DoesNotApply, Edit
from conformance.process.engine_side import source_tree
from conformance.process.wire import TREE_VARIABLE

_FIX = "VLLM_CONFORMANCE_FIX"
_fix = Changes()


def use_tree() -> None:
    if tree := os.environ.get(TREE_VARIABLE):
        source_tree.install(Path(tree))


def fix(edits: Sequence[Edit]) -> str | None:
    """In place of the one before. Gives the reason if it does not apply."""
    _fix.undo()
    os.environ.pop(_FIX, None)
    try:
        _fix.apply(edits)
    except DoesNotApply as reason:
        return str(reason)
    os.environ[_FIX] = json.dumps(edits)
    return None


def catch_up() -> None:
    loader.follow_renames()
    _fix.apply(map(_edit_from, json.loads(os.environ.get(_FIX, "[]"))))


def _edit_from(fields: list[Any]) -> Edit:
    function, old, new, otherwise, is_literal = fields
    return Edit(function, old, new, otherwise and _edit_from(otherwise), is_literal)
