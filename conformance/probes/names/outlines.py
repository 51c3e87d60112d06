"""Read the members of vLLM's classes and modules from their source, without importing them."""

import ast
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from conformance.probes.names.table import Place

Function = ast.FunctionDef | ast.AsyncFunctionDef
Parameters = tuple[str, ...]  # with "*" before the keyword-only ones
Members = dict[str, Parameters | None]  # None for a member that is not a function

_VERSION = re.compile(r"""^__version__\b.*?['"]([^'"]+)""", re.MULTILINE)
_CLASS = re.compile(r"^class (\w+)\(([^)]*)\)", re.MULTILINE)
_CACHE_ROOTS = ("SingleTypeKVCacheManager", "KVCacheSpec")
_PROPERTIES = ("property", "cached_property", "setter")


class Outline(NamedTuple):
    place: Place  # where it is defined
    members: Members  # including inherited ones, and attributes that its methods assign
    lineage: tuple[Place, ...]  # itself, and its bases
    # Each function's source, one statement per line. The key "" has the other statements.
    texts: Callable[[], dict[str, str]]


class Sources:
    def __init__(self, package: Path) -> None:
        self.package = package
        self._statements: dict[str, list[ast.stmt] | None] = {}
        self._outlines: dict[Place, Outline | None] = {}
        self._files: dict[str, str] | None = None

    @property
    def version(self) -> str:
        with suppress(OSError, IndexError):
            return str(_VERSION.findall((self.package / "_version.py").read_text("utf-8"))[0])
        return ""

    def outline(self, place: Place) -> Outline | None:
        if place not in self._outlines:
            # Stored first, so that circular imports end the recursion.
            self._outlines[place] = None
            self._outlines[place] = self._class(place) if place.cls else self._module(place)
        return self._outlines[place]

    def digest(self, place: Place, others: Iterable[str]) -> str:
        """A hash of the files that an outline is read from: its module, and its bases' modules."""
        digest = hashlib.sha256()
        for module in (place.module, *others):
            digest.update(self._read(module) or b"")
        digest.update(" ".join(() if place.cls else self.submodules(place.module)).encode())
        return digest.hexdigest()[:12]

    def submodules(self, module: str) -> list[str]:
        folder = self.package.joinpath(*module.split("."))
        files = (path.stem for path in folder.glob("[!_]*.py"))
        return sorted((*files, *(path.parent.name for path in folder.glob("*/__init__.py"))))

    def modules_defining(self, cls: str) -> set[str]:
        definition = re.compile(rf"\nclass {cls}\b")
        return {module for module, text in self._all_files().items() if definition.search(text)}

    def cache_classes(self) -> dict[str, str]:
        """Every subclass of the cache manager and of `KVCacheSpec`, and its base class."""
        found = [each for text in self._all_files().values() for each in _CLASS.findall(text)]
        kinds = dict.fromkeys(_CACHE_ROOTS, "")
        while more := {
            name: base
            for name, bases in sorted(found)
            for base in reversed(re.findall(r"\w+", bases))
            if base in kinds and name not in kinds
        }:
            kinds |= more
        return dict(sorted(kinds.items()))

    def _all_files(self) -> dict[str, str]:
        if self._files is None:
            self._files = {}
            for folder, below, names in os.walk(self.package):
                below[:] = set(below) - {"third_party", "__pycache__"}
                for path in (Path(folder, name) for name in names if name.endswith(".py")):
                    parts = path.relative_to(self.package).with_suffix("").parts
                    module = ".".join(parts).removesuffix(".__init__")
                    self._files[module] = "\n" + path.read_text("utf-8", errors="replace")
        return self._files

    def _path(self, module: str) -> Path:
        folder = self.package.joinpath(*module.split("."))
        is_package = (folder / "__init__.py").exists()
        return folder / "__init__.py" if is_package else folder.with_suffix(".py")

    def _read(self, module: str) -> bytes | None:
        with suppress(OSError):
            return self._path(module).read_bytes()
        return None

    def _body(self, module: str) -> list[ast.stmt] | None:
        if module not in self._statements:
            source, name = self._read(module), str(self._path(module))
            body = None if source is None else list(_flat(ast.parse(source, name).body))
            self._statements[module] = body
        return self._statements[module]

    def _module(self, place: Place) -> Outline | None:
        if (body := self._body(place.module)) is None:
            return None
        members = _defined_in(body, is_class=False) | dict.fromkeys(self.submodules(place.module))
        return Outline(place, members, (place,), cache(lambda: texts_of(body)))

    def _class(self, place: Place) -> Outline | None:
        body = self._body(place.module) or []
        for name in place.cls.split("."):
            found = [each for each in body if isinstance(each, ast.ClassDef) and each.name == name]
            if not found:
                origin = self._origin(place.module, place.cls)
                return self.outline(origin) if origin != place else None
            body = list(_flat(found[-1].body))
        spelled = (ast.unparse(base).partition("[")[0] for base in found[-1].bases)
        bases = list(filter(None, (self.outline(self._origin(place.module, b)) for b in spelled)))
        members: Members = {}
        for base in reversed(bases):
            members |= base.members
        members = dict.fromkeys(_assigned_in(body)) | members | _defined_in(body, is_class=True)
        lineage = (place, *dict.fromkeys(each for base in bases for each in base.lineage))

        @cache
        def texts() -> dict[str, str]:
            return joined([texts_of(body), *(base.texts() for base in bases)])

        return Outline(place, members, lineage, texts)

    def _origin(self, module: str, dotted: str) -> Place:
        """Where a class that this module names is defined, following its imports."""
        first, dot, rest = dotted.partition(".")
        for each in self._body(module) or ():
            if not isinstance(each, ast.ImportFrom):
                continue
            for alias in (alias for alias in each.names if (alias.asname or alias.name) == first):
                package = self._path(module).relative_to(self.package).parts
                above = ("vllm", *package[: -each.level]) if each.level else ()
                top, *source = (*above, *filter(None, (each.module or "").split(".")))
                if top != "vllm":
                    break
                if rest and self._read(below := ".".join((*source, alias.name))) is not None:
                    return Place(below, rest)
                return Place(".".join(source), alias.name + dot + rest)
        return Place(module, dotted)


def _flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements, including those inside `if` and `try`."""
    for each in body:
        if isinstance(each, ast.If | ast.Try):
            yield from _flat([*each.body, *each.orelse])
        else:
            yield each


def _defined_in(body: list[ast.stmt], is_class: bool) -> Members:
    members: Members = {}
    for each in body:
        if isinstance(each, Function):
            members[each.name] = _parameters(each, is_class)
        elif isinstance(each, ast.ClassDef):
            members[each.name] = None
        elif isinstance(each, ast.Import | ast.ImportFrom):
            members |= dict.fromkeys(alias.asname or alias.name for alias in each.names)
        elif isinstance(each, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(each) if isinstance(node, ast.Name))
            members |= {name.id: None for name in names if isinstance(name.ctx, ast.Store)}
    return members


def _parameters(function: Function, is_method: bool) -> Parameters | None:
    decorators = [ast.unparse(each) for each in function.decorator_list]
    if any(each.endswith(_PROPERTIES) for each in decorators):
        return None
    given, has_self = function.args, is_method and "staticmethod" not in decorators
    by_place = [each.arg for each in (*given.posonlyargs, *given.args)][has_self:]
    return spelled_parameters(by_place, [each.arg for each in given.kwonlyargs])


def spelled_parameters(by_place: Iterable[str], by_keyword: list[str]) -> Parameters:
    return (*by_place, *(["*", *by_keyword] if by_keyword else ()))


def _assigned_in(body: list[ast.stmt]) -> Iterator[str]:
    for node in (node for each in body if isinstance(each, Function) for node in ast.walk(each)):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def texts_of(body: Iterable[ast.stmt]) -> dict[str, str]:
    """Each definition's source, normalised for layout, comments and docstrings."""
    parts = []
    for each in body:
        for node in ast.walk(each):
            if isinstance(node, Function | ast.ClassDef) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)):
            name = each.name if isinstance(each, Function | ast.ClassDef) else ""
            parts.append({name: ast.unparse(each)})
    return joined(parts)


def joined(parts: Iterable[dict[str, str]]) -> dict[str, str]:
    whole: dict[str, str] = {}
    for name, text in (each for part in parts for each in part.items()):
        whole[name] = f"{whole[name]}\n{text}" if name in whole else text
    return whole
