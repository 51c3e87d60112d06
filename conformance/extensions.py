"""Load users' plugins, and hold what they register through `conformance.api`."""

import runpy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from conformance.errors import BadInput


@dataclass
class _Added:
    invariants: dict[str, Callable[[Any], Iterable[tuple[str, str]] | None]] = field(
        default_factory=dict
    )
    machine: Any = None
    # Returns the violations of that machine's Hypothesis invariants, for a run.
    check_machine: Callable[[Any], Iterable[Any]] | None = None
    worker_probe: str | None = None


ADDED = _Added()


def load(plugins: Iterable[str]) -> None:
    """Each plugin is the path of a Python file, or the name of a module."""
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                runpy.run_path(plugin, run_name=Path(plugin).stem)
            else:
                import_module(plugin)
        except Exception as error:
            raise BadInput(f"the plugin {plugin}: {type(error).__name__}: {error}") from error
