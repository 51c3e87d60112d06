"""Harmless changes to the newest release's scheduler and cache managers, made in a tree."""

import ast
import re

_SCHEDULER, _POOL = "v1/core/sched/scheduler.py", "v1/core/block_pool.py"
_MANAGERS = "v1/core/single_type_kv_cache_manager.py"


def _replace(tree, file, old, new):
    path = tree / "vllm" / file
    text = path.read_text()
    assert old in text, f"{file} has no {old!r}"
    path.write_text(text.replace(old, new))


def rename(tree, old, new, *folders):
    word, found = re.compile(rf"\b{old}\b"), False
    for path in (path for each in folders for path in (tree / "vllm" / each).rglob("*.py")):
        if old in (text := path.read_text()):
            path.write_text(word.sub(new, text))
            found = True
    assert found, old


def rename_attributes(tree):
    rename(tree, "deferred_frees", "fenced_blocks", "v1/core")
    rename(tree, "req_to_blocks", "block_tables", "v1")


def rename_methods(tree):
    rename(tree, "_preempt_request", "_evict_running", "v1/core")
    rename(tree, "move_block_hashes", "transfer_hashes", "v1/core")


def rename_a_field(tree):
    """Its own class only declares it, which proves nothing."""
    rename(tree, "new_block_ids_to_zero", "blocks_to_clear", "")


def move_a_method(tree):
    """To a new base class, in a module of its own."""
    path = tree / "vllm" / _POOL
    lines = (text := path.read_text()).splitlines(keepends=True)
    named = (each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.FunctionDef))
    (method,) = (each for each in named if each.name == "_maybe_evict_cached_block")
    moved = "".join(lines[method.lineno - 1 : method.end_lineno])
    path.with_name("eviction.py").write_text(
        f"from __future__ import annotations\n\n\nclass Evicting:\n{moved}"
    )
    _replace(tree, _POOL, moved, "")
    derived = "from .eviction import Evicting\n\n\nclass BlockPool(Evicting):"
    _replace(tree, _POOL, "class BlockPool:", derived)


def add_arguments(tree):
    """One by keyword, and one before the others. An old one is now given by keyword."""
    _replace(tree, _POOL, "def touch(self, blocks:", "def touch(self, *, why: str = '', blocks:")
    for path in (tree / "vllm").rglob("*.py"):
        if "pool.touch(" in (text := path.read_text()):
            path.write_text(text.replace("pool.touch(", "pool.touch(why='a hit', blocks="))
    declared = "def _apply_cow(\n        self,"
    _replace(tree, _MANAGERS, declared, f"{declared} why: str,")
    _replace(tree, _MANAGERS, "self._apply_cow(", "self._apply_cow('a partial hit', ")


def split_a_function(tree):
    first = "        if self._request_blocks_can_be_freed(request):\n            self.kv_cache_m"
    rest = "        self._release_or_defer(request)\n\n    def _release_or_defer(self, request):\n"
    _replace(tree, _SCHEDULER, first, rest + first)


REFACTORINGS = (
    rename_attributes,
    rename_methods,
    rename_a_field,
    move_a_method,
    add_arguments,
    split_a_function,
)


def all_six(tree):
    for refactor in REFACTORINGS:
        refactor(tree)
