"""`python -m conformance.releases.write_locks [VERSION|FOLDER ...]` writes probes/names/locks/.

A folder holds a release's `vllm/`. With no argument, every supported V1 release is read.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uv

from conformance.errors import BadInput, EngineError, shown
from conformance.probes.names import lock_files
from conformance.probes.names.lock_files import Lock
from conformance.probes.names.outlines import Sources
from conformance.releases import catalog, environments, trees


@contextmanager
def _package(given: str) -> Iterator[Path]:
    if trees.is_path(given):
        yield Path(given, "vllm")
        return
    version = catalog.release_for(given).version
    cached = (each for each in environments.cached() if each.version == version and each.is_ready)
    if environment := next(cached, None):
        yield next(environment.folder.glob("lib/*/site-packages/vllm"))
        return
    with tempfile.TemporaryDirectory() as scratch:
        wheel = ("--no-deps", "--no-cache", "--only-binary", "vllm", f"vllm=={version}")
        install = (uv.find_uv_bin(), "pip", "install", "--python", sys.executable, *wheel)
        done = subprocess.run(
            [*install, "--target", scratch], cwd=scratch, capture_output=True, text=True
        )
        if done.returncode:
            raise EngineError(f"uv could not fetch vLLM {version}:\n{done.stderr}")
        yield Path(scratch, "vllm")


def _write(given: str) -> Lock:
    with _package(given) as package:
        sources = Sources(package)
        if lock_files.names_no_release(sources.version):
            raise BadInput(f"{shown(given)} holds no vllm/_version.py that names a release")
        lock = lock_files.lock_of(sources, sources.version)
    (lock_files.FOLDER / f"{lock.version}.toml").write_text(lock_files.dumps(lock), "utf-8")
    return lock


def _changes(lock: Lock) -> Iterator[str]:
    """The names that this release has dropped, and the cache classes that it has added."""
    known = lock_files.versions()
    if not (place := known.index(lock.version)):
        return
    before = lock_files.load(known[place - 1])
    for key, entry in lock.entries.items():
        for name in sorted(entry.lacks & before.entries[key].has.keys()):
            yield f"  lacks {key}.{name}, which {before.version} has"
    for name in sorted(lock.cache_classes.keys() - before.cache_classes.keys()):
        yield f"  has the new cache class {name}({lock.cache_classes[name]})"


def main(arguments: list[str]) -> None:
    for given in arguments or [each.version for each in catalog.SUPPORTED if not each.has_v0]:
        try:
            lock = _write(given)
        except (BadInput, EngineError) as error:
            sys.exit(f"error: {error}")
        print(f"vLLM {lock.version}", *_changes(lock), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
