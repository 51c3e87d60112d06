"""The defaults of the `gpu` backend. A trace's own settings go before them.

Left alone, vLLM would compile for minutes and fill the card with blocks, all of which are read at
every transition.
"""

from collections.abc import Collection

from conformance.trace.model import PRESETS, Settings

_POOL = {"num_gpu_blocks_override": 1024}
_GIB = 1 << 30
# For a cache that vLLM sizes: a preset's weights, graphs and CUDA's own needs, and some to spare.
_PRESET_BYTES = 2 * _GIB


def defaults(model: str, generation: str, given: Settings, available: Collection[str]) -> Settings:
    if generation == "v0":
        # V0 has no blocks for a model without attention, and refuses to be given any.
        pool = {} if model.startswith("mamba") else _POOL
        return {"swap_space": 1 / 128, **pool} if model in PRESETS else {}
    settings: Settings = {"enforce_eager": True}
    if given.get("enable_extensible_kv_cache"):
        return settings | ({"gpu_memory_utilization": _preset_share()} if model in PRESETS else {})
    if "num_gpu_blocks_override" not in given:
        if model not in PRESETS and "max_model_len" in given:
            # That length may need any number of blocks.
            return settings
        # With -1, vLLM takes the greatest length that fits.
        settings |= _POOL if model in PRESETS else {**_POOL, "max_model_len": -1}
    if "kv_cache_memory_bytes" in available:
        # The number of blocks decides the size. These only spare vLLM its demand for a free card,
        # and its measuring, which another process on the card would upset.
        settings |= {"kv_cache_memory_bytes": _GIB, "gpu_memory_utilization": 0.01}
    return settings


def _preset_share() -> float:
    from vllm.platforms import current_platform

    return float(min(0.9, _PRESET_BYTES / current_platform.get_device_total_memory()))
