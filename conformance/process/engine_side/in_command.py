"""At the start of each Python in a watched command: put a source tree or a backend in place."""

import os
import runpy
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.process.engine_side import source_tree
from conformance.process.wire import BACKEND_VARIABLE, TREE_VARIABLE

# A backend must come before each of these, and takes seconds that other programs need not spend.
_AFTER_THE_BACKEND = ("torch", "transformers", "triton", "vllm")


def prepare(site_file: str) -> None:
    others = [each for each in sys.path if Path(each) != Path(site_file).parent]
    if (own := PathFinder.find_spec("sitecustomize", others)) and own.origin:
        runpy.run_path(own.origin, run_name="sitecustomize")
    if not PathFinder.find_spec("vllm"):
        return
    if tree := os.environ.get(TREE_VARIABLE):
        source_tree.install(Path(tree))
    if backend := os.environ.get(BACKEND_VARIABLE):
        sys.meta_path.insert(0, _AtFirstImport(backend))


class _AtFirstImport:
    def __init__(self, backend: str) -> None:
        self._backend = backend

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in _AFTER_THE_BACKEND and (spec := PathFinder.find_spec(name)):
            spec.loader = self  # type: ignore[assignment]
            return spec
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` once this has returned."""
        sys.meta_path.remove(self)
        del sys.modules[placeholder.__name__]
        _install(self._backend)
        import_module(placeholder.__name__)


def _install(backend: str) -> None:
    from conformance.drive import loader

    plugins = os.environ.get("VLLM_PLUGINS", "vllm_conformance_watch")
    ours = loader.install(backend, "v1")
    os.environ["VLLM_PLUGINS"] = ",".join(sorted({os.environ["VLLM_PLUGINS"], *plugins.split(",")}))
    arguments = import_module("vllm").EngineArgs
    complete = arguments.__post_init__

    def __post_init__(self: Any) -> None:
        vars(self).update(ours | loader.for_a_server(backend, vars(self)))
        complete(self)

    arguments.__post_init__ = __post_init__
