"""A fix applies on top of somebody else's change, and never loses it. A toy stands for vLLM."""

import subprocess
import sys
from textwrap import dedent

import pytest

_RELEASED = """\
class Pool:
    def __init__(self):
        self.held = []

    def take(self, blocks):
        for block in blocks:
            self.held.append(max(block, 0))
        return len(self.held)
"""
_FIX = """
from conformance.patching.edits import Changes, DoesNotApply, Edit
old = "self.held.append(max(block, 0))"
try:
    new = f"if block in self.held:\\n                continue\\n            {old}"
    Changes().apply([Edit("v1.pool:Pool.take", old, new)])
except DoesNotApply as reason:
    print(reason)
"""
_CHANGED = "text = inspect.getsource(pool).replace('return len', 'return 100 + len')\n"


def _after(tmp_path, patch="", tree=_RELEASED, method="take"):
    """What it makes of a block that is given twice: 1 if the fix is in place."""
    for folder, text in (("site", _RELEASED), ("tree", tree)):
        (tmp_path / folder / "vllm/v1").mkdir(parents=True)
        (tmp_path / folder / "vllm/__init__.py").touch()
        (tmp_path / folder / "vllm/v1/pool.py").write_text(text)
    (tmp_path / "patch.py").write_text(patch)
    script = """
        import ast, inspect, runpy, sys, textwrap
        from conformance.patching import sources
        sys.path.insert(0, "tree")
        from vllm.v1 import pool
        sys.path[0] = "site"
        with sources.noting():
            runpy.run_path("patch.py", globals())
    """
    script = f"{dedent(script)}{_FIX}print(pool.Pool().{method}([7, 7]))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert not done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    "patch",
    [
        pytest.param(
            f"{_CHANGED}exec(compile(text, pool.__file__, 'exec'), made := {{}})\n"
            "pool.Pool.take.__code__ = made['Pool'].take.__code__",
            id="swaps its code",
        ),
        pytest.param(
            f"{_CHANGED}exec(textwrap.dedent(text[text.index('    def take'):]), made := {{}})\n"
            "pool.Pool.take = made['take']",
            id="compiles it alone",
        ),
        pytest.param(
            "tree = ast.parse(inspect.getsource(pool))\n"
            "last = tree.body[0].body[1].body[-1]\n"
            "last.value = ast.BinOp(ast.Constant(100), ast.Add(), last.value)\n"
            "exec(compile(ast.fix_missing_locations(tree), pool.__file__, 'exec'), vars(pool))",
            id="edits its syntax tree",
        ),
        pytest.param(
            "original = pool.Pool.take\n"
            "def take(self, blocks):\n    return 100 + original(self, blocks)\n"
            "pool.Pool.take = take",
            id="wraps it",
        ),
        pytest.param(
            "saved = {'take': pool.Pool.take}\n"
            "pool.Pool.take = lambda self, blocks: 100 + saved['take'](self, blocks)",
            id="wraps it, and keeps it in a table",
        ),
    ],
)
def test_a_fix_and_a_patch_of_one_function_both_take_effect(tmp_path, patch):
    assert _after(tmp_path, patch) == "101"


def test_a_change_with_no_text_is_kept_and_the_fix_refused(tmp_path):
    patch = (
        "code = pool.Pool.take.__code__\n"
        "pool.Pool.take.__code__ = code.replace("
        "co_names=tuple('sum' if name == 'len' else name for name in code.co_names))"
    )
    assert _after(tmp_path, patch) == "Pool.take was changed, and its text is not known\n14"


def test_a_fix_follows_renames_and_lines_that_are_broken_anew(tmp_path):
    tree = _RELEASED.replace("held", "kept").replace("take", "claim").replace("block ", "unit ")
    tree = tree.replace("(max(block, 0))", "(\n    # why\n    max(unit, 0),\n)")
    assert _after(tmp_path, tree=tree, method="claim") == "1"


def test_a_fix_is_refused_where_its_own_line_does_something_else(tmp_path):
    said = _after(tmp_path, tree=_RELEASED.replace("max(block, 0)", "block"))
    assert said == "v1.pool:Pool.take has no 'self.held.append(max(block, 0))'\n2"
