"""Offer the stand-in device to vLLM as a platform plugin.

Plugins are found through installed distributions, and this package may only be on the path. Some
releases look for them as soon as `vllm` is imported.
"""

import functools
import importlib.metadata
from collections.abc import Iterable
from importlib.metadata import EntryPoint
from typing import Any

from conformance.backends.patching import replace

NAME = "stand-in"
_GROUP = "vllm.platform_plugins"


def platform_class() -> str:
    return f"{__package__}.platform.StandInPlatform"


def activate() -> None:
    installed = importlib.metadata.entry_points

    @functools.cache  # or each engine would scan every installed package
    def entry_points(**selection: Any) -> Iterable[object]:
        if selection.get("group") == _GROUP:
            return [EntryPoint(NAME, f"{__name__}:{platform_class.__name__}", _GROUP)]
        return installed(**selection)

    replace(importlib.metadata, entry_points=entry_points)
    platforms = importlib.import_module("vllm.platforms")
    # Each of vLLM's own would ask a driver whether its device is there.
    platforms.builtin_platform_plugins.clear()
    chosen = type(platforms.current_platform)
    if f"{chosen.__module__}.{chosen.__name__}" != platform_class():
        raise RuntimeError(f"vLLM has already chosen {chosen}")
