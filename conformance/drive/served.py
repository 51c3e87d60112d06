"""A `vllm serve` configuration as it was given, and as vLLM resolved it."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from conformance.trace.model import Settings

CONNECTOR, SPECULATION, EVENTS = "kv_transfer_config", "speculative_config", "kv_events_config"
# The settings that a small engine takes over from a deployment. Each of these as it is:
SWITCHES = (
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
BLOCK = 16  # the least that CUDA takes
# Each of these switches a feature on by its size. This is the size that suits a small engine.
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
FEATURES = frozenset((*SWITCHES, *AMOUNTS, CONNECTOR, SPECULATION, EVENTS))


class ServeLine(NamedTuple):
    """Any of its values may be a key or a token."""

    words: tuple[str, ...]  # what follows `vllm`, or the module of its API server
    environment: dict[str, str]
    file: Settings | None  # what is in the file after `--config`
    folders: tuple[str, ...]  # a model's path is relative to the first of these that has it

    def __repr__(self) -> str:
        return "ServeLine(...)"


class Connector(NamedTuple):
    name: str  # as it was given, if vLLM has one of that name
    names: frozenset[str]  # vLLM's own names for its class; none if that was not loaded
    role: str
    options: Settings  # its numbers and switches


class Served(NamedTuple):
    model: str  # a preset, a folder or a hub ID
    settings: Settings  # features, sizes and the model's own, with no connector or drafter
    limits: Settings  # a server's batch sizes, given or not
    others: Settings  # the rest of the numbers, switches and choices that vLLM took
    traits: frozenset[str]  # of every setting, as a fixture's needs spell them
    connectors: tuple[Connector, ...]  # with those inside a `MultiConnector` in its place
    load_failure_policy: str | None
    # The drafts' lengths, and a `method`: ngram, another lookup, mtp, another head, or model.
    speculation: Settings
    unread: tuple[str, ...]  # the names of settings that may bear on anything
    left_out: tuple[str, ...]  # the names of all that a small engine does not take over
    notes: tuple[str, ...]
    sees_images: bool
    latent_attention: Literal["dense", "sparse"] | None


def without_text(message: str, settings: Settings) -> str:
    """vLLM's errors quote what they refuse. The switches have only vLLM's own words."""
    texts = texts_in({name: settings[name] for name in settings if name not in SWITCHES})
    for text in sorted(texts, key=len, reverse=True):
        message = re.sub(rf"(?i)(?<!\w){re.escape(text)}(?!\w)", "...", message)
    return message


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from re.findall(r"[\w+/=.-]{3,}", value)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
