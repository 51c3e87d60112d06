"""Find a vLLM source tree's version, and the release in whose environment it runs."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from conformance.errors import BadInput, shown
from conformance.releases import catalog
from conformance.releases.catalog import Release
from conformance.trace.model import PRESETS
from conformance.trace.values import existing_folder
from conformance.versions import parse_version, releases_near

_STATED = re.compile(r"""^(?:__version__\b.*?['"]|Version: )([^'"\s]+)""", re.MULTILINE)


def is_path(given: str) -> bool:
    """Whether a `--vllm` value is a path. A folder that is named like a version needs `./`."""
    return parse_version(given) is None and ("/" in given or bool(existing_folder(given)))


def release_of_tree(given: str, assumed: str | None, fallback: Release | None) -> Release:
    """`fallback` serves where neither the user nor the tree names a version."""
    if (tree := existing_folder(given)) is None:
        raise BadInput(f"there is no folder {shown(given)}")
    if not os.path.isfile(tree / "vllm" / "__init__.py"):
        is_inside = tree.name == "vllm" and os.path.isfile(tree / "__init__.py")
        advice = f"; give the folder above it, {tree.parent}" if is_inside else ""
        raise BadInput(f"{shown(given)} is not a source tree that holds vllm/{advice}")
    own = _version_of(tree)
    if version := assumed or own:
        release = _release_for(version)
    elif fallback:
        release, version = fallback, fallback.tree_version or fallback.version
    else:
        raise BadInput(
            f"{shown(given)} has no vllm/_version.py, PKG-INFO or git tag that gives its version. "
            f"Name the release that it is based on: --assume-version {catalog.VERSIONS[-1]}"
        )
    return release._replace(presets=PRESETS, tree=tree, tree_version=own or version)


def _version_of(tree: Path) -> str | None:
    """git comes first: a generated file is left over from whichever commit was last built."""
    found = []
    if (tree / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            describe = ["git", "-C", str(tree), "describe", "--tags", "--match", "v[0-9]*"]
            done = subprocess.run(describe, capture_output=True, text=True, timeout=30)
            found.append(done.stdout)
    for name in ("vllm/_version.py", "PKG-INFO", "vllm/version.py"):
        with suppress(OSError):
            found += _STATED.findall((tree / name).read_text("utf-8-sig", errors="replace"))
    return next((str(version) for version in map(parse_version, found) if version), None)


def _release_for(version: str) -> Release:
    """The release at or before this version. A candidate for a supported release uses that."""
    before, *later = releases_near(version)
    return catalog.release_for(later[0] if later and later[0] in catalog.VERSIONS else before)
