"""One model for each kind of cache. A file in this folder needs no mention anywhere else."""

from functools import lru_cache
from importlib import import_module
from pkgutil import iter_modules

from conformance.check.caches.base import Cache, Sizes
from conformance.observation.profile import Profile

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


@lru_cache(maxsize=16)
def caches_of(profile: Profile) -> tuple[Cache, ...]:
    """A model for each cache group."""
    groups = enumerate(profile.groups)
    return tuple(Cache.KINDS[group.kind](profile, index) for index, group in groups)


def blocks_for_one(profile: Profile, other: Sizes | None = None) -> int:
    """About what vLLM demands of a pool, at its own or other sizes: room for one whole request."""
    in_flight = profile.token_budget * profile.in_flight
    lengths = profile.block_size, profile.max_model_len, in_flight, profile.lookahead
    sizes = other or Sizes(*lengths, profile.caches_prefixes)
    # vLLM gives a group whose tokens take less memory larger blocks, in proportion.
    return sum(
        cache.blocks_to_start(
            sizes._replace(block=sizes.block * cache.block_size // profile.block_size)
            if cache.grows
            else sizes
        )
        for cache in caches_of(profile)
    )
