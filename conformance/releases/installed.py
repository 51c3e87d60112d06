"""Inspect the installed vLLM without importing it."""

import ast
from importlib.util import find_spec
from pathlib import Path


def installed_folder() -> Path | None:
    spec = find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def installed_has_v0() -> bool:
    folder = installed_folder()
    return bool(folder and (folder / "core" / "scheduler.py").exists())


def settings_in(folder: Path) -> frozenset[str]:
    """The fields of its `EngineArgs`, to which a fork or a nightly build may have added."""
    try:
        module = ast.parse((folder / "engine" / "arg_utils.py").read_bytes())
    except (OSError, SyntaxError, ValueError):
        # Importing vLLM will report the error.
        return frozenset()
    return frozenset(
        field.target.id
        for node in module.body
        if isinstance(node, ast.ClassDef) and node.name == "EngineArgs"
        for field in node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
    )
