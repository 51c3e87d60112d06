"""Parse vLLM's version strings, and relate a source build's version to the nearest releases."""

import re
from collections.abc import Iterable

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

# Stands for a build of unknown version, which is most often vLLM's main branch.
_LATER_THAN_ANY = "999"
_DESCRIBED = re.compile(r"(.+?)(?:-([0-9]+)-g[0-9a-f]+)?(?:-dirty)?")


def parse_version(given: str) -> Version | None:
    """Parse a version from pip or `git describe`. None for "dev", or a clone with no tags."""
    described = _DESCRIBED.fullmatch(given.strip())
    try:
        tag = Version(described[1] if described else "")
    except InvalidVersion:
        return None
    if described and int(described[2] or 0):
        # As vLLM's build names a commit after a tag.
        tag = Version(f"{tag.major}.{tag.minor}.{tag.micro + (not tag.pre)}.dev{described[2]}")
    return tag if tag.release[:2] > (0, 1) else None


def releases_near(given: str) -> tuple[str, ...]:
    """The releases whose bugs a build may have: itself, or those on either side, oldest first."""
    if (version := parse_version(given)) is None:
        return (_LATER_THAN_ANY,)
    if not version.is_prerelease:
        return (version.public,)
    major, minor, micro = version.major, version.minor, version.micro
    if micro:
        # vLLM's main branch counts as the next patch release until it becomes the next minor one.
        return (f"{major}.{minor}.{micro - 1}", version.base_version, f"{major}.{minor + 1}.0")
    return (f"{major}.{max(minor - 1, 0)}.0", version.base_version)


def in_range(version: str, ranges: Iterable[str]) -> bool:
    try:
        release = Version(version)
    except InvalidVersion:
        return False
    return any(SpecifierSet(spelled).contains(release, prereleases=True) for spelled in ranges)


def may_be_in_range(version: str, ranges: Iterable[str]) -> bool:
    return any(in_range(release, ranges) for release in releases_near(version))
