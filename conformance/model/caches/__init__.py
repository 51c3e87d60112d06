"""One model for each kind of cache. A file in this folder needs no mention anywhere else."""

from functools import lru_cache
from importlib import import_module
from pkgutil import iter_modules

from conformance.model.caches.base import Cache
from conformance.observation.profile import Profile

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


@lru_cache(maxsize=16)
def caches_of(profile: Profile) -> tuple[Cache, ...]:
    """A model for each cache group."""
    groups = enumerate(profile.groups)
    return tuple(Cache.KINDS[group.kind](profile, index) for index, group in groups)
