"""What users' plugins have added through `conformance.api`, and loading those plugins."""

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
    # Gives the violations of that machine's own invariants, for a run.
    check_machine: Callable[[Any], Iterable[Any]] | None = None
    worker_probe: str | None = None


ADDED = _Added()


def load(plugins: Iterable[str]) -> None:
    """Each is a Python file, or the name of a module."""
    for plugin in plugins:
        try:
            if plugin.endswith(".py"):
                runpy.run_path(plugin, run_name=Path(plugin).stem)
            else:
                import_module(plugin)
        except Exception as error:
            raise BadInput(f"the plugin {plugin}: {type(error).__name__}: {error}") from error
