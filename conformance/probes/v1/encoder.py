"""Read the scheduler's account of the encoder cache, as a pool.

vLLM counts tokens and gives them no places, so each image that is held is laid after the last. An
image that is cached and that nobody holds is free.
"""

from typing import Any

from conformance.observation.snapshot import Pool, Units
from conformance.probes.hooks import watch


def room_for_images(scheduler: Any) -> int:
    """What an encoder gives to cross-attention is in blocks, and is never looked up again."""
    is_cached = not scheduler.vllm_config.model_config.is_encoder_decoder
    return int(scheduler.encoder_cache_manager.cache_size) * is_cached


class EncoderProbe:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._sizes: dict[str, int] = {}
        self._last: Pool | None = None
        watch(manager, "allocate", before=self._allocating)

    def _allocating(self, request: Any, index: int) -> None:
        self._sizes[request.mm_features[index].identifier] = request.get_num_encoder_embeds(index)

    def pool(self) -> Pool:
        manager, held = self._manager, 0
        if len(self._sizes) > 2 * len(manager.cached):
            self._sizes = {key: size for key, size in self._sizes.items() if key in manager.cached}
        holders: dict[str, Units] = {}
        for key, names in manager.cached.items():
            if names:
                units = tuple(range(held, held := held + self._sizes[key]))
                holders |= {name: holders.get(name, ()) + units for name in sorted(names)}
        free = manager.num_free_slots + sum(manager.freeable.values())
        pool = Pool(
            "encoder tokens",
            "cached",
            manager.cache_size,
            tuple(range(held, held + free)),
            (holders,),
            for_running=False,
            # A request takes its cached images as it is considered, and may then not be admitted.
            keeps_preempted=True,
            shared=True,
            free_count=manager.num_freeable_slots,
        )
        if self._last is None or pool != self._last:
            self._last = pool
        return self._last
