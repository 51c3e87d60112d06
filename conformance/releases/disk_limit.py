"""For `bisect --max-disk`: install release after release, and keep the cache under a size limit.

uv hard-links an environment's files from its own cache, so removing the environment alone frees
next to nothing, and that cache is not ours to empty. Under a limit, uv therefore downloads into a
folder inside ours, which is counted, and can be removed.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from conformance.errors import BadInput, EngineError, shown
from conformance.releases import environments, file_locks
from conformance.releases.catalog import Release

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)([mgt])(i?)b?")


def gigabytes(given: str) -> float:
    size = _SIZE.fullmatch("".join(given.lower().split()))
    if not size or not float(size[1]):
        raise BadInput(f"expected a size above zero, such as 40GB, got {shown(given)}")
    unit: int = (1024 if size[3] else 1000) ** ("mgt".index(size[2]) + 2)
    return float(size[1]) * unit / 10**9


@contextmanager
def installer(
    limit_gb: float | None, say: Callable[[str], None]
) -> Iterator[Callable[[Release], object]]:
    if limit_gb is None:
        yield partial(environments.install, say=say)
        return
    # Two at once would each count on the same room.
    lock = environments.cache_folder() / ".bisect.lock"
    with ExitStack() as held:
        try:
            held.enter_context(
                file_locks.acquired(lock, "another bisect that has a disk limit", say)
            )
        except OSError as error:
            raise EngineError(f"cannot write to {environments.cache_folder()}: {error}") from None
        limited = _Limited(limit_gb, say)
        held.callback(limited.drop_downloads)
        yield limited.install


class _Limited:
    def __init__(self, limit_gb: float, say: Callable[[str], None]) -> None:
        self._limit_gb = limit_gb
        self._say = say
        self._downloads = environments.cache_folder() / "bisect-downloads"
        self._ours: list[str] = []

    def install(self, release: Release) -> None:
        if environments.is_cached(release.version):
            return
        if not self._make_room(needed := environments.disk_gb_for(release)):
            raise EngineError(
                f"installing it needs about {needed:g} GB, and {self._used():.1f} of the "
                f"{self._limit_gb:g} GB allowed are taken by environments that must stay"
            )
        if environments.install(release, self._say, self._downloads):
            # Its size was an estimate.
            fits = self._make_room(0)
            self._ours.append(release.version)
            if not fits:
                self._remove(release.version)
                raise EngineError(f"once installed, it did not fit in {self._limit_gb:g} GB")

    def drop_downloads(self) -> None:
        shutil.rmtree(self._downloads, ignore_errors=True)

    def _make_room(self, needed_gb: float) -> bool:
        """Downloads are removed last, since the next release may need the same torch."""
        removals: list[Callable[[], None]] = [partial(self._remove, each) for each in self._ours]
        for remedy in [*removals, self.drop_downloads]:
            if self._used() + needed_gb <= self._limit_gb:
                return True
            remedy()
        return self._used() + needed_gb <= self._limit_gb

    def _remove(self, version: str) -> None:
        if environments.remove_if_unused(version, self._say):
            self._ours.remove(version)
            self._say(f"Removed vLLM {version}, to stay under {self._limit_gb:g} GB")

    def _used(self) -> float:
        return environments.gigabytes_in(environments.cache_folder())
