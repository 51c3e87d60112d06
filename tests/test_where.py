"""A finding says where in vLLM to look."""

from random import Random

import pytest

from conformance.patching import hunks
from conformance.patching.renamed_code import renamed
from conformance.triage import where
from tests import trees
from tests.faults import stored
from tests.faults.catalog import NAMED_FAULTS
from tests.harness import NEWEST, command
from tests.measure.where import add_harmless_hunks, rank_with_no_baseline

BEFORE = "LIMIT = 1\n\n\nclass Pool:\n    def free(self):\n        self.a()\n        self.b()\n"


def test_a_hunk_inside_a_function_can_be_taken_back(tmp_path):
    after = BEFORE.replace("= 1", "= 2").replace("        self.a()\n", "")
    for build, text in (("base", BEFORE), ("change", after)):
        (tmp_path / build / "v1").mkdir(parents=True)
        (tmp_path / build / "v1/pool.py").write_text(text)
    root = str(tmp_path / "change")
    constant, deletion = hunks.hunks(root, str(tmp_path / "base"))
    assert (list(constant.lines), list(deletion.lines)) == ([1], [6])
    assert hunks.taking_back(root, constant) is None
    edit = hunks.taking_back(root, deletion)
    assert (edit.function, after.replace(edit.old, edit.new)[9:]) == (
        "v1.pool:Pool.free",
        BEFORE[9:],
    )


def test_a_changed_constant_is_no_rename():
    assert renamed("a = b or False; c()", "a = b or True; c()", attributes=False) == {}


@pytest.mark.vllm
def test_the_faulty_hunk_comes_first_and_is_annotated(tmp_path):
    name, tree = "abort-keeps-blocks", trees.copy_of(NEWEST, tmp_path)
    trees.change(tree, edit := NAMED_FAULTS[name].edit)
    add_harmless_hunks(tree, Random(0), None)
    lines = hunks.lines_of(tree / (file := "vllm/v1/core/sched/scheduler.py"))
    span = hunks.functions_in(tree / file)["Scheduler.finish_requests"]
    number = span.start + 1 + [line.strip() for line in lines[span]].index(edit.new)
    flags = "--vllm", tree, "--baseline", NEWEST, "--backend", "sim"
    done = command("replay", stored.path_of(name, NEWEST), *flags, env={"GITHUB_ACTIONS": "true"})
    assert f"\nLook at: {file}:{number}, " in done.stdout
    assert f"\n::error file={file},line={number}," in done.stderr


@pytest.mark.parametrize("name", ["unknown-abort-raises", "old-state-freed-twice"])
def test_with_no_baseline_the_stack_or_the_last_touch_leads(engine_for, name):
    assert rank_with_no_baseline(engine_for(NEWEST, "sim"), name) == 1


def test_a_known_bug_is_where_its_fix_is(engine_for):
    root = engine_for(NEWEST, "sim").build.root
    file, line = where.of_fixture(root, "parallel-sampling-abort-keeps-parent")[0].split(":")
    span = hunks.functions_in(trees.package_of(NEWEST).parent / file)
    assert file == "vllm/v1/engine/output_processor.py"
    assert span["OutputProcessor.abort_requests"].start < int(line)
    assert int(line) <= span["OutputProcessor.abort_requests"].stop
