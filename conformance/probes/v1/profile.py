"""What a V1 engine resolved its settings to."""

from typing import Any

from conformance.observation.profile import OFFLOADING, SCRIPTED, Feature, Group, Limits, Profile
from conformance.probes.names import has
from conformance.probes.precision import is_steady, tolerance_for
from conformance.probes.v1 import statistics
from conformance.probes.v1.blocks import managers_of
from conformance.probes.v1.caches import caches_answers, groups_of
from conformance.probes.v1.connectors import kind_of, offloading
from conformance.probes.v1.encoder import room_for_images

# N-grams have no cache. An MTP or EAGLE head's holds the same positions as the model's attention.
_MODELLED_DRAFTERS = ("ngram", "mtp", "eagle")
_OF_SAMPLING = {
    Feature.SAMPLING,
    Feature.LATE_STOP,
    Feature.RESUMABLE,
    Feature.TEXT,
    Feature.PENALTIES,
    Feature.OUTPUT_KINDS,
    Feature.CACHE_EVENTS,
    Feature.CACHE_SKIP,
}


def _value(owner: object, name: str) -> Any:
    """0 where the release is too old to have it."""
    return (has(name) and getattr(owner, name.partition(".")[2])) or 0


def _limits_of(config: Any, blocks: int) -> Limits:
    def given(name: str) -> Any:
        return _value(config, f"SchedulerConfig.{name}")

    is_fixed = config.enable_chunked_prefill and not given("long_prefill_token_threshold_adaptive")
    return Limits(
        tokens=config.max_num_scheduled_tokens or config.max_num_batched_tokens,
        chunk=config.long_prefill_token_threshold if is_fixed else 0,
        running=given("max_num_active_seqs"),
        watermark=int(config.watermark * blocks),
        admits_whole_prompts=config.scheduler_reserve_full_isl,
        keeps_images_whole=config.disable_chunked_mm_input,
        loads_in_a_step=given("max_async_kv_loads_per_step"),
        loads_in_flight=given("max_num_inflight_kv_loads"),
    )


def profile_of(core: Any, groups: tuple[Group, ...] | None = None) -> Profile:
    config, scheduler = core.vllm_config, core.scheduler
    cache, limits = scheduler.kv_cache_manager, config.scheduler_config
    model = config.model_config
    if groups is None:
        groups = groups_of(scheduler)
    features = set(Feature) - {Feature.PAIR, Feature.RANKS, Feature.MESSAGES}
    if not config.lora_config:
        features.remove(Feature.ADAPTERS)
    connector = kind_of(config)
    is_scripted = connector == SCRIPTED
    features -= {Feature.TRUE_STATE} if is_scripted else {Feature.SCRIPT, Feature.HELD_TRANSFERS}
    is_stand_in = config.device_config.device.type == "cpu"
    if not (is_stand_in and config.cache_config.kv_offloading_size):
        features.remove(Feature.FAILING_COPIES)
    encoder_cache = room_for_images(scheduler)
    if model.is_encoder_decoder:
        features.remove(Feature.RESUMABLE)
    if not encoder_cache:
        features.remove(Feature.IMAGES)
    if model.skip_tokenizer_init:
        features.remove(Feature.TEXT)
    if not (model.enable_sleep_mode or is_stand_in):
        features.remove(Feature.SLEEP)
    if not is_stand_in:
        features.remove(Feature.DEEP_SLEEP)
    if not statistics.are_broadcast(config):
        features.remove(Feature.ROUTING)
    if not statistics.are_kept(scheduler):
        features.remove(Feature.STATISTICS)
    if not model.enable_prompt_embeds:
        features.remove(Feature.EMBEDS)
    if not config.kv_events_config:
        features.remove(Feature.CACHE_EVENTS)
    features -= _OF_SAMPLING if model.runner_type == "pooling" else {Feature.POOLING}
    if not is_steady(model):
        features.remove(Feature.STEADY_LOGPROBS)
    speculation = config.speculative_config
    replays_states = _value(config.cache_config, "CacheConfig.use_replayssm")
    if speculation and (replays_states or not speculation.method.startswith(_MODELLED_DRAFTERS)):
        features.remove(Feature.PROVENANCE)
    bounds = _limits_of(limits, cache.block_pool.num_gpu_blocks)
    budget = limits.max_num_batched_tokens
    unit = cache.block_pool.hash_block_size
    matches_inside = (
        any(unit < first.block_size for first in groups[:1])
        and config.cache_config.enable_prefix_caching
    )
    return Profile(
        block_size=min((group.block_size for group in groups), default=unit),
        max_model_len=model.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        token_budget=budget,
        chunk=min(limits.long_prefill_token_threshold or budget, budget),
        blocks=cache.block_pool.num_gpu_blocks,
        slots=limits.max_num_seqs,
        groups=groups,
        features=frozenset(features),
        pending_table="finished_req_ids",
        lookahead=max(scheduler.num_lookahead_tokens, config.num_speculative_tokens),
        chunks_prompts=limits.enable_chunked_prefill,
        in_flight=core.batch_queue_size,
        matches_inside_blocks=matches_inside,
        match_unit=unit * matches_inside,
        stream_interval=limits.stream_interval,
        tolerance=tolerance_for(model.dtype),
        connector=connector,
        fails_bad_loads=bool(connector) and not scheduler.recompute_kv_load_failures,
        policy=str(scheduler.policy.value),
        limits=bounds,
        zeroes_blocks=has("Scheduler.needs_kv_cache_zeroing"),
        reorders_queue=bool(_value(limits, "SchedulerConfig.cache_aware_admission_window")),
        lets_requests_rest=bool(connector)
        or config.parallel_config.pipeline_parallel_size > 1
        or _value(limits, "SchedulerConfig.prefill_schedule_interval") > 1
        or bounds.tokens != budget,
        holds_admissions_back=bool(limits.watermark or bounds.running),
        caches_prefixes=config.cache_config.enable_prefix_caching,
        caches_answers=all(map(caches_answers, managers_of(scheduler))),
        key_lookahead=_value(cache.block_pool, "BlockPool.num_hash_lookahead_tokens"),
        retention=_value(config.cache_config, "CacheConfig.prefix_cache_retention_interval"),
        host_blocks=offloading.room_for_blocks(scheduler) if connector == OFFLOADING else 0,
        offloads_tails=matches_inside
        and connector == OFFLOADING
        and offloading.stores_tails(scheduler),
        has_drafter_cache=bool(speculation) and not speculation.method.startswith("ngram"),
        has_delta_net=hasattr(model.hf_text_config, "linear_num_value_heads"),
        schedules_ahead=bool(limits.async_scheduling),
        workers=config.parallel_config.world_size,
        speculates=bool(speculation),
        # A real drafter may find none, but a scheduler that runs ahead cannot know that.
        always_drafts=bool(speculation and limits.async_scheduling)
        and not speculation.num_speculative_tokens_per_batch_size,
        trims_at_stop_string=has("OutputProcessor._trim_surplus_tokens"),
        has_mtp_head=bool(getattr(model.hf_text_config, "num_nextn_predict_layers", 0)),
        model_takes_adapters=bool(_value(model, "ModelConfig.is_lora_supported")),
        max_adapters=config.lora_config.max_loras if config.lora_config else 0,
        encoder_cache=encoder_cache,
        encoder_budget=scheduler.max_num_encoder_input_tokens,
    )
