"""Shared engines as a change and its baseline."""

from dataclasses import replace

from conformance.bugs.records import fixes
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Step
from conformance.triage.baseline import Baseline
from tests.faults.catalog import patch_for

PARENT = "parallel-sampling-abort-keeps-parent"


def change(engine, folder, *edits):
    """Until the next patch of the catalog's."""
    plant = patch_for("").removesuffix("::")
    (patch := folder / "change.py").write_text(
        f"import runpy\nrunpy.run_path({plant!r}, {{'ARGUMENT': ''}}, '__patch__')\n"
        "from tests.faults.catalog import PLANTED, Edit\n"
        f"PLANTED.apply({edits!r})\n"
    )
    engine.patch(str(patch))


def baseline_of(engine):
    """The same release, unchanged. It is loaded once for all tests."""
    baseline = Baseline(replace(engine.target, patch=None), engine)
    with baseline.engine() as other:
        other.patch(patch_for(""))
    return baseline


def aborted(children):
    """It shows the bug of `PARENT`, whose fixture has two children."""
    ops = (Add("a", 3, 4, n=children), Step(), Abort("a"))
    return Trace(ops, {"max_model_len": 32, "max_num_seqs": 4}, "llama")


def parent_fixed_for(children):
    (edit,) = fixes()[PARENT].edits
    only = f"req_state.parent_req and req_state.parent_req.n == {children} and"
    return edit._replace(new=edit.new.replace("req_state.parent_req and", only, 1))
