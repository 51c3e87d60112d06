"""A V1 engine's profile, with what only its driver knows: the front, the preset and the backend."""

from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from conformance.drive import settings
from conformance.drive.setup import Setup
from conformance.drive.v1 import images
from conformance.drive.v1.front import AVAILABLE
from conformance.drive.v1.surface import callable_on, new_settings
from conformance.observation.profile import ANY_CONNECTOR, Feature, Profile
from conformance.probes.v1.profile import profile_of
from conformance.trace.model import (
    MIXED_TOKENIZER,
    NIXL_CONNECTORS,
    OFFLOADER,
    PRESETS,
    PRESETS_WITH_EAGLE,
    SIMPLE_OFFLOADER,
    WITH_AUDIO,
    connectors_in,
)
from conformance.trace.routes import SERVER_FLAGS

# With only `kv_offloading_size`, none is named.
_OVER_STAND_INS = {None, OFFLOADER, SIMPLE_OFFLOADER, *NIXL_CONNECTORS}
_OF_DRIVERS = {Feature.HTTP, Feature.SPEECH}
_QUEUE_LIMITS = {"max_num_queued_reqs", "max_num_queued_tokens"}


def driven_profile(core: Any, setup: Setup, computes: bool, takes_logit_bias: bool) -> Profile:
    profile, config, is_preset = profile_of(core), core.vllm_config, setup.model in PRESETS
    # With a clip, a prompt goes straight to the engine, and takes no text.
    has_tokenizer = is_preset and setup.model != WITH_AUDIO
    is_lacking = {
        Feature.STREAMS: setup.front == "sync",
        Feature.HTTP: setup.front != "http",
        Feature.SPEECH: computes or setup.settings.get("tokenizer") != MIXED_TOKENIZER,
        Feature.LOGPROBS: not computes,
        # Only a preset's processor is known to make an image of any number of tokens.
        Feature.IMAGES: computes and not is_preset,
        Feature.TEXT: not has_tokenizer or "tokenizer" in setup.settings,
        Feature.LATE_STOP: not takes_logit_bias,
    }
    limits, speculation = config.scheduler_config, config.speculative_config
    has_fixed_drafts = bool(speculation) and not speculation.num_speculative_tokens_per_batch_size
    configs = limits, config.cache_config, config.model_config
    is_stand_in = config.device_config.device.type == "cpu"
    has_our_copier = is_stand_in and connectors_in(setup.settings) <= _OVER_STAND_INS
    resolved = {"scheduling_policy": limits.policy}
    is_async, given = setup.front != "sync", setup.settings
    of_engine = {name: given[name] for name in given if name not in (*SERVER_FLAGS, "tokenizer")}
    queued = (
        given.get("max_num_queued_reqs") if is_async and "max_num_queued_reqs" in AVAILABLE else 0
    )
    return profile._replace(
        limits=profile.limits._replace(queued=queued if isinstance(queued, int) else 0),
        may_refuse=not given.keys().isdisjoint(
            new_settings().union(_QUEUE_LIMITS if is_async else ())
        ),
        renders_images=images.renders(setup),
        hashes_images=profile.caches_prefixes or given.get(images.RENDERING) != 0,
        methods=callable_on(AsyncLLM if is_async else LLMEngine),
        features=(profile.features | _OF_DRIVERS) - set(filter(is_lacking.get, is_lacking)),
        altered=settings.altered(of_engine, AVAILABLE, configs, resolved),
        copies_take_time=profile.connector == ANY_CONNECTOR and not has_our_copier,
        makes_up_tokens=not computes,
        always_drafts=profile.always_drafts or (has_fixed_drafts and not computes),
        fits_eagle_head=setup.model in PRESETS_WITH_EAGLE,
        model_has_tokenizer=has_tokenizer,
    )
