"""What vLLM makes of a configuration, and the small engine that stands for it.

Only the settings that are named here are ever passed on, so a key or a token cannot reach a report.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from conformance.deployment.words import Words
from conformance.model.caches import caches_of
from conformance.observation.profile import Profile, Setup
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.trace import values
from conformance.trace.errors import BadInput
from conformance.trace.model import PRESETS_WITH_EAGLE, SCRIPTED_CONNECTOR, Settings, connector_in

BLOCK = 16  # the least that CUDA takes
_CONNECTOR, _SPECULATION = "kv_transfer_config", "speculative_config"
_SWITCHES = (
    "async_scheduling",
    "async_scheduling_depth",
    "cache_aware_admission_threshold",
    "cache_aware_admission_window",
    "disable_chunked_mm_input",
    "disable_hybrid_kv_cache_manager",
    "enable_chunked_prefill",
    "enable_lora",
    "enable_mamba_shared_prefix_checkpoint",
    "enable_prefix_caching",
    "enable_prompt_embeds",
    "long_prefill_token_threshold_adaptive",
    "mamba_cache_mode",
    "prefill_schedule_interval",
    "runner",
    "scheduler_reserve_full_isl",
    "scheduling_policy",
    "stream_interval",
    "watermark",
)
# Each switches a feature on by its size. This is the size that suits a small engine.
AMOUNTS: Settings = {
    "kv_offloading_size": 2**-10,
    "long_prefill_token_threshold": BLOCK,
    "max_async_kv_loads_per_step": 1,
    "max_loras": 2,
    "max_num_inflight_kv_loads": 1,
    "max_num_scheduled_tokens": BLOCK,
    "pipeline_parallel_size": 2,
    "prefix_cache_retention_interval": BLOCK,
    "prefix_match_unit": BLOCK // 2,
}
_EVENTS = "kv_events_config"
FEATURES = frozenset((*_SWITCHES, *AMOUNTS, _CONNECTOR, _SPECULATION, _EVENTS))
_SIZES = (
    "block_size",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_gpu_blocks_override",
)
_OF_THE_MODEL = ("hf_overrides", "language_model_only", "limit_mm_per_prompt", "revision")
_OF_SPECULATION = ("num_speculative_tokens", "num_speculative_tokens_per_batch_size")
_OF_OFFLOADING = (
    "blocks_per_chunk",
    "eviction_policy",
    "offload_prompt_only",
    "store_threshold",
    "sync_load_budget_bytes",
)


class Deployment(NamedTuple):
    model: str
    settings: Settings  # at its own sizes
    profile: Profile
    preset: str  # with the same kinds of cache
    features: Settings  # for that preset, at small sizes, with vLLM's defaults spelled out
    notes: tuple[str, ...]
    # Its own connector's name and switches, where the features may have the scripted one.
    connector: frozenset[str] = frozenset()

    @property
    def sizes(self) -> Settings:
        """As vLLM resolved them. Its pool is not among them, since that depends on the device."""
        profile = self.profile
        return {
            "block_size": profile.block_size,
            "max_model_len": profile.max_model_len,
            "max_num_seqs": profile.slots,
            "max_num_batched_tokens": profile.token_budget,
        }

    @property
    def layers(self) -> set[str]:
        """What a fixture's `takes` may ask of a model."""
        return layers_of(self.profile)


def layers_of(profile: Profile) -> set[str]:
    caches = caches_of(profile)
    kinds = {cache.kind if cache.grows else cache.layer for cache in caches}
    shapes = {"one cache group": len(caches) == 1, "Mamba alone": kinds == {"Mamba"}}
    return kinds | set(filter(shapes.get, shapes))


def resolve(engine: SupervisedEngine, words: Words) -> Deployment:
    """The engine should be on `sim`, where a model's config is enough."""
    with values.at("--config"):
        given = engine.serve_settings(words.words)
        if not isinstance(name := given.pop("model", None), str):
            raise BadInput("it names no model")
        beside = words.folder / name
        model = values.model(str(beside) if values.existing_folder(str(beside)) else name)
    settings = {key: given[key] for key in (*FEATURES, *_SIZES, *_OF_THE_MODEL) if key in given}
    notes = list(_stand_in_for_connector(settings))
    _publish_nothing(settings)
    speculation: Any = settings.pop(_SPECULATION, None)
    stages = settings.pop("pipeline_parallel_size", 1)
    # Neither a drafter nor a stage changes the kinds of cache, and both are slow to start.
    engine.start(Setup(model, "sync", dict(sorted(settings.items()))))
    profile = engine.profile
    if stages != 1:
        settings["pipeline_parallel_size"] = stages
    features = {
        name: AMOUNTS.get(name, value)
        for name, value in sorted(settings.items())
        if name in FEATURES and (value or name not in AMOUNTS)
    }
    features |= {
        "enable_prefix_caching": profile.caches_prefixes,
        "enable_chunked_prefill": profile.chunks_prompts,
    }
    features |= {"runner": "pooling"} if profile.pools else {}
    preset = _preset_for(profile, speculation)
    if speculation:
        features[_SPECULATION] = _drafter(speculation, preset)
        settings[_SPECULATION] = _drafter(speculation, preset, is_own_model=True)
    # A drafter or a stage may change this default, so vLLM is asked with those in place.
    engine.start(Setup(preset, "sync", features | {"block_size": BLOCK, "max_model_len": 64}))
    features.setdefault("async_scheduling", engine.profile.schedules_ahead)
    if unused := sorted(given.keys() - settings.keys() - {"pipeline_parallel_size"}):
        notes.append(f"these settings of the configuration were left out: {', '.join(unused)}")
    notes.append(f"the preset {preset} stands for its model, with the same kinds of cache")
    return Deployment(
        model, settings, profile, preset, features, tuple(notes), _connector_of(given)
    )


def _connector_of(given: Settings) -> frozenset[str]:
    transfer: Any = given.get(_CONNECTOR) or {}
    options = transfer.get("kv_connector_extra_config", {})
    switches = (f"{name}=true" for name in options if options[name] is True)
    return frozenset(filter(None, (connector_in(given), *switches)))


def _publish_nothing(settings: Settings) -> None:
    """Cache events are made as in the deployment, and go to none of its addresses."""
    events: Any = settings.pop(_EVENTS, None) or {}
    if events.get("enable_kv_cache_events"):
        settings[_EVENTS] = {"enable_kv_cache_events": True, "publisher": "null"}


def _stand_in_for_connector(settings: Settings) -> Iterator[str]:
    transfer: Any = settings.pop(_CONNECTOR, None)
    if not transfer:
        return
    name, extra = transfer.get("kv_connector"), transfer.get("kv_connector_extra_config", {})
    if name in (None, "OffloadingConnector"):
        settings.setdefault("kv_offloading_size", AMOUNTS["kv_offloading_size"])
        if options := {key: extra[key] for key in _OF_OFFLOADING if key in extra}:
            settings[_CONNECTOR] = {"kv_connector_extra_config": options}
        return
    kept = {key: transfer[key] for key in ("kv_role", "kv_load_failure_policy") if key in transfer}
    settings[_CONNECTOR] = {"kv_connector": SCRIPTED_CONNECTOR, **kept}
    yield f"the scripted connector stands for {name}, and may do more than that does"


def _preset_for(profile: Profile, speculation: Any) -> str:
    layers = layers_of(profile)
    if "Mamba" not in layers:
        if "sliding window" in layers:
            return "gemma4" if len({group.block_size for group in profile.groups}) > 1 else "gemma3"
        return "llama4" if "chunked local" in layers else "llama"
    if not any(cache.grows for cache in caches_of(profile)):
        return "mamba2"
    if profile.has_delta_net:
        return "qwen3.5" if profile.encoder_cache and not speculation else "qwen3-next"
    return "nemotron-h"


def _drafter(speculation: Any, preset: str, is_own_model: bool = False) -> dict[str, object]:
    """Any drafter with a cache of its own is like the preset's head."""
    lengths = {key: speculation[key] for key in _OF_SPECULATION if key in speculation}
    lengths.setdefault("num_speculative_tokens", 1)
    method = str(speculation.get("method", speculation.get("model", "")))
    head = "eagle" if preset in PRESETS_WITH_EAGLE else "mtp" if preset == "qwen3-next" else None
    if is_own_model:
        head = "mtp" if method.endswith("mtp") else None
    if head and not method.startswith(("ngram", "suffix")):
        return {"method": head, **lengths}
    return {"method": "ngram", **lengths, "prompt_lookup_max": 2}
