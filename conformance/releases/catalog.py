"""The supported releases, and what is known of each before it is installed."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from conformance.errors import BadInput, unknown
from conformance.probes.names import lock_files
from conformance.trace.model import LATENT_PRESETS, PRESETS
from conformance.versions import in_range, may_be_in_range


class Release(NamedTuple):
    version: str
    # Dependencies are resolved as of this date, since later ones break old releases.
    dependencies_until: str | None
    presets: tuple[str, ...]
    has_v0: bool
    download_gb: float = 4.0
    disk_gb: float = 9.0
    gpu_packages_gb: float = 0.0  # of that, if it has been seen to run without them
    is_sim_only: bool = False  # the other backends may work, but are not tested
    # A source tree that runs over this release's environment, and the version that it has.
    tree: Path | None = None
    tree_version: str | None = None

    def __str__(self) -> str:
        return f"the vLLM in {self.tree}" if self.tree else f"vLLM {self.version}"

    @property
    def as_flag(self) -> str:
        return str(self.tree or self.version)


_MAMBA_1 = ("jamba", "mamba")


def _v1_release(version: str) -> Release:
    """One is supported once it has a lock of its private names."""
    lacks: tuple[str, ...] = ("gemma4",) if in_range(version, ["<0.28"]) else ()
    lacks = _MAMBA_1 if in_range(version, [">=0.35"]) else lacks
    lacks += LATENT_PRESETS if in_range(version, ["<0.32"]) else ()
    presets = tuple(each for each in PRESETS if each not in lacks)
    if in_range(version, ["<0.34"]):
        return Release(version, None, presets, False, is_sim_only=True)
    return Release(version, None, presets, False, disk_gb=9.5, gpu_packages_gb=1.5)


SUPPORTED = (
    Release("0.5.1", "2024-07-25", ("jamba",), True, 3.0, 6.0),
    Release("0.5.2", "2024-07-25", ("jamba",), True, 3.0, 6.0),
    Release("0.5.3", "2024-07-25", ("jamba",), True, 3.0, 6.0),
    Release("0.6.2", "2024-10-01", ("jamba",), True, 3.0, 6.5),
    Release("0.6.4.post1", "2024-11-20", _MAMBA_1, True, 3.5, 7.0),
    Release("0.6.5", "2024-12-22", _MAMBA_1, True, 3.5, 7.0),
    Release("0.7.3", "2025-03-01", _MAMBA_1, True, 3.5, 7.5),
    Release("0.10.2", "2025-09-20", (*_MAMBA_1, "mamba2"), True, 5.0, 10.0),
    *map(_v1_release, lock_files.versions()),
)
VERSIONS = tuple(release.version for release in SUPPORTED)
_MAINTAINED = VERSIONS[-3:]


def release_for(given: str) -> Release:
    """An unsupported version is tried too, installed like the next supported one."""
    try:
        version = Version(given.strip())
    except InvalidVersion:
        raise BadInput(no_such_release(given)) from None
    later = [release for release in SUPPORTED if Version(release.version) >= version]
    if later and Version(later[0].version) == version:
        return later[0]
    recipe = (later or SUPPORTED[-1:])[0]
    earlier = [release for release in SUPPORTED if Version(release.version) < version]
    is_sim_only = bool(earlier) and earlier[-1].is_sim_only
    # Nobody has tried what it imports.
    untried = recipe._replace(version=str(version), presets=PRESETS, gpu_packages_gb=0.0)
    return untried._replace(is_sim_only=is_sim_only)


def no_such_release(given: str) -> str:
    return unknown("vLLM release", given, VERSIONS)


def newest_for(model: str | None, affected: Iterable[str], must_have: bool) -> Release:
    """The newest supported release that has the model, and if possible is among the affected."""
    with_model = [each for each in SUPPORTED if model not in PRESETS or model in each.presets]
    hit = [release for release in SUPPORTED if in_range(release.version, affected)]
    both = [release for release in hit if release in with_model]
    return (both or ([] if must_have else hit) or with_model)[-1]


def notes_on_age(version: str) -> list[str]:
    """A warning for a search of a release older than the three that we keep clean."""
    if may_be_in_range(version, [f">={_MAINTAINED[0]}"]):
        return []
    return [
        f"only the newest three releases ({', '.join(_MAINTAINED)}) are kept free of unexplained "
        f"findings, so one on vLLM {version} may be an old bug that has no fixture"
    ]
