"""Import vLLM from a source tree, over an installed release that supplies what a build would make.

Nothing is written into the tree. A file that the release has unchanged takes its compiled code
from there, and any other is compiled afresh, so no stale code outlives a `git checkout`.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

# Python that a build generates or fetches. Any other that the tree lacks has been deleted.
_BUILT = ("vllm._version", "vllm.vllm_flash_attn", "vllm.third_party")


def install(tree: Path) -> None:
    installed = PathFinder.find_spec("vllm")
    assert installed and installed.origin, "a tree runs over a release's environment"
    sys.meta_path.insert(0, _Finder(tree, Path(installed.origin).parents[1]))


class _Finder:
    def __init__(self, tree: Path, site: Path) -> None:
        self._tree, self._site = tree, site

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        *parents, _ = parts = name.split(".")
        if parts[0] != "vllm":
            return None
        spec = PathFinder.find_spec(name, [str(self._tree.joinpath(*parents))])
        if spec is None or (spec.origin is None and name.startswith(_BUILT)):
            built = PathFinder.find_spec(name, [str(self._site.joinpath(*parents))])
            if built and (name.startswith(_BUILT) or str(built.origin).endswith(".so")):
                return built
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            twin = self._site / Path(spec.origin).relative_to(self._tree)
            spec.loader = _Loader(name, spec.origin, twin)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, twin: Path) -> None:
        super().__init__(name, path)
        self._twin = twin

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        if self._twin.is_file() and self._twin.read_bytes() == source:
            code = SourceFileLoader(fullname, str(self._twin)).get_code(fullname)
            assert code
            return _moved(code, self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


def _moved(code: CodeType, path: str) -> CodeType:
    """So that a stack names the tree's file."""
    constants = (_moved(c, path) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=path, co_consts=tuple(constants))
