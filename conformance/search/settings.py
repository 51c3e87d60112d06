"""Engine settings, drawn once for each engine.

They are small, so that limits are met within a few operations, and are sized from what a first
engine resolved, since vLLM may raise the block size to fit a Mamba state.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from random import Random
from typing import Literal, NamedTuple

from conformance.check.caches import blocks_for_one, caches_of
from conformance.check.caches.attention import Attention
from conformance.check.caches.base import Sizes
from conformance.check.caches.cross import CrossAttention
from conformance.check.caches.local import ChunkedLocal, Local
from conformance.drive.observable import CONNECTOR_SETTINGS
from conformance.drive.setup import Build
from conformance.drive.topology import EXTENSIBLE_CACHE, has_worker_processes, is_paired, ranks_in
from conformance.observation.profile import SCRIPTED_CONNECTOR, Profile
from conformance.trace.model import (
    MIXED_TOKENIZER,
    MULTI_CONNECTOR,
    NIXL,
    NIXL_PUSH,
    OFFLOADER,
    SIMPLE_OFFLOADER,
    Settings,
    connectors_in,
)
from conformance.trace.routes import SERVER_FLAGS
from conformance.trace.settings import NONE

Room = Literal["tight", "any", "ample"]
_WIDE = 256  # vLLM's long-standing default batch
_BUDGET = "max_num_batched_tokens"
_OFFLOADING_GIB = (2**-14, 2**-12, 2**-10)  # from a few of a preset's blocks to all of them
_AMPLE_GIB = 2**-8
_IMAGE_CACHE_GIB = (2**-17, 2**-10)  # for a few of the preset's images, and for all
_LARGEST_IMAGE = 6  # as its processor makes them, in tokens
# A lesser feature is on once in so many times. With the same odds for all engines, two seldom meet.
_SELDOM = (12, 12, 3)
SIZES = {
    "block_size",
    "max_model_len",
    "max_num_seqs",
    _BUDGET,
    "num_gpu_blocks_override",
    "encoder_cache_size",
    # These change no behaviour of a deployment: the presets' tokenizer, and whether it has graphs.
    "skip_tokenizer_init",
    "enforce_eager",
}
_PLAIN_SHARE, _NEW_SHARE, _FAVOURED_SHARE = 0.03, 0.35, 0.7  # of engines, for each such setting


_LONGEST_IF_SLOW = 1024  # tokens
_ROOM_FOR_A_TOOL_CALL = 88  # tokens: it is in the prompt, and then in the answer


class Leaning(NamedTuple):
    """How one draw departs from the usual odds."""

    wants: Mapping[str, bool | str] = {}  # as a feature has them
    favoured: frozenset[str] = frozenset()  # the words of a change
    shunned: Collection[tuple[str, str]] = ()  # a name and a value's `repr`, which never start
    may_pair: bool = True

    def among(self, random: Random, name: str, options: Sequence[object]) -> Sequence[object]:
        if self.shunned:
            options = [each for each in options if (name, repr(each)) not in self.shunned] or [None]
        if (want := self.wants.get(name)) is not None:
            return [each for each in options if _is_as_wanted(each, want)] or options
        if self.favoured and random.random() < _FAVOURED_SHARE:
            return [each for each in options if self._is_favoured(name, each)] or options
        return options

    def _is_favoured(self, name: str, option: object) -> bool:
        inside = re.findall(r"'(\w+_\w+)':", repr(option)) if isinstance(option, dict) else ()
        return option is not None and not self.favoured.isdisjoint((name, *inside))


def _is_as_wanted(option: object, want: bool | str) -> bool:
    return bool(re.search(want, repr(option))) if isinstance(want, str) else bool(option) == want


def first_settings(build: Build) -> Settings:
    """For the engine that shows which block size and cache groups this model gets."""
    settings: Settings = {"max_model_len": 64, "max_num_seqs": 4, "enable_prefix_caching": True}
    if build.backend == "gpu":
        settings |= {"max_model_len": 2048, "num_gpu_blocks_override": 384, "block_size": 16}
        settings["enforce_eager"] = True
    else:
        settings["block_size"] = 4
    return {name: value for name, value in settings.items() if name in build.tunable}


def as_deployed(build: Build) -> Settings:
    """CUDA graphs, and vLLM's own cache mode. One shape serves all, so it is compiled once."""
    settings: Settings = {"enforce_eager": False, EXTENSIBLE_CACHE: True}
    settings |= {"max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    settings |= {"enable_chunked_prefill": True, "enable_prefix_caching": True}
    return {name: value for name, value in settings.items() if name in build.tunable}


def draw_settings(
    random: Random,
    build: Build,
    first: Profile,
    pinned: Settings,
    room: Room = "any",
    leaning: Leaning = Leaning(),  # noqa: B008
) -> Settings:
    """They are for the sync front, unless `build` lacks it.

    A tight engine chunks its prompts, and has a pool that two requests can outgrow. An ample one
    caches prefixes, and has room to keep those of several requests.
    """
    settings: Settings = {}
    is_served = build.fronts == ("http",)
    is_tight, is_ample = room == "tight", room == "ample"
    odds = random.choice(_SELDOM)

    def draw(name: str, *options: object) -> object:
        """None leaves a setting to vLLM. Later draws go by the pinned value, if there is one."""
        value = pinned.get(name)
        if name in build.tunable and name not in pinned:
            value = random.choice(leaning.among(random, name, options))
        if value is not None:
            settings[name] = None if value == NONE else value
        return value

    def seldom(name: str, *options: object) -> object:
        return draw(name, *options, *[None] * (odds - 1) * len(options))

    def size(name: str, *options: int) -> int:
        value = draw(name, *options)
        return value if isinstance(value, int) else options[0]

    block = first.block_size
    if build.backend == "gpu":
        draw("enforce_eager", True)
        block = size("block_size", block, block, 2 * block, 4 * block)
    else:
        block = size("block_size", block, block, 2 * block, max(block, 16))
    if build.backend == "cpu" and build.has_core_process:
        draw("enforce_eager", None, False)
    # A window differs from full attention only in a request that is several times as long.
    has_window = any(isinstance(cache, Local) for cache in caches_of(first))
    lengths = [4, 8, 12, 20, 20, 24] if has_window else [3, 4, 4, 6, 6, 8, 12, 20]
    if build.slow_batches:
        lengths = [each for each in lengths if each * block <= _LONGEST_IF_SLOW] or lengths[:1]
    may_speak = is_served and first.model_has_tokenizer
    if speaks := may_speak and draw("tokenizer", None, *[MIXED_TOKENIZER] * 3):
        lengths = [-(-_ROOM_FOR_A_TOOL_CALL // block)]
        draw("reasoning_parser", None, None, "qwen3", "deepseek_r1")
    length = size(
        "max_model_len",
        block * random.choice(lengths[-3:] if is_ample else lengths) + random.randint(-1, 1),
    )
    for name, flags in SERVER_FLAGS.items() if is_served else ():
        draw(name, None, *flags * (1 + 2 * bool(speaks and name.endswith("parser"))))
    if is_served:
        draw("shutdown_timeout", None, 60)
    is_wide = not build.slow_batches and random.random() < (0.3 if first.slots > _WIDE else 0.05)
    is_wide &= room == "any"
    batches = (_WIDE,) if is_wide else (3, 4) if is_tight else (1, 2, 2, 3, 4, 4, 4, 8)
    batch = size("max_num_seqs", *((4, 12, 12) if speaks else batches))
    policy = draw("scheduling_policy", None, "priority")
    depth: object = 1
    if draw("async_scheduling", True, False):
        depth = draw("async_scheduling_depth", None, None, 3, 4) or 2
    draw("disable_async_output_proc", None, True)
    draw("preemption_mode", None, None, "swap")
    draw("num_scheduler_steps", None, None, None, 2, 4, 8)
    draw("scheduler_reserve_full_isl", None, False)
    if ranks_in(pinned) > 1:
        # By default an idle wave lasts longer than most examples.
        draw("dp_sync_interval", None, 1, 2, 2, 3, 4)
    seldom("watermark", 0.2)
    seldom("prefill_schedule_interval", 2, 3)
    seldom("max_num_active_seqs", max(1, batch - 1))
    if speaks:
        draw("stream_interval", None, None, 3, 7)
    else:
        seldom("stream_interval", 2, 3)
    may_pool = first.model_has_tokenizer and build.backend != "gpu"
    may_pool &= "speculative_config" not in pinned and not is_paired(pinned)
    pools = (
        draw("runner", *[None] * (6 if is_served else 15), "pooling" if may_pool else None)
        == "pooling"
    )
    if pools and is_served:
        draw("pooler_config", None, {"task": "token_embed"})
    drafters = _drafters(random, first) if not pools else []
    speculation = draw(
        "speculative_config", *[None] * max(2, len(drafters)) * (1 + is_ample), *drafters
    )
    drafts = speculation.get("num_speculative_tokens", 0) if isinstance(speculation, dict) else 0

    # Where vLLM chunks by default, so do most engines.
    chunking = (True,) if is_tight else (True, False, first.chunks_prompts, first.chunks_prompts)
    # With cross-attention vLLM has no chunks and no connector, and by default no prefix caching.
    is_cross = any(isinstance(cache, CrossAttention) for cache in caches_of(first))
    if not is_cross and draw("enable_chunked_prefill", *chunking):
        budgets: tuple[int, ...] = (block, block + 1, 2 * block, 3 * block - 1, 4 * block, length)
        budgets = budgets[: 5 if build.has_core_process else 3] if is_tight else budgets
        budget = size(_BUDGET, *(max(each, batch * (1 + drafts)) for each in budgets))
        if draw("long_prefill_token_threshold", None, None, block, block, block + 1, 2 * block):
            seldom("long_prefill_token_threshold_adaptive", True)
        if budget > (least := max(block, batch * (1 + drafts))):
            seldom("max_num_scheduled_tokens", max(least, budget // 2))
        if pinned.get("pipeline_parallel_size", 1) != 1:
            # Its default is beyond any prompt of ours.
            draw("pp_microbatch_min_tokens", None, block)
    else:
        budget = size(_BUDGET, max(length, batch), max(2 * length, 2 * batch))

    # vLLM does this by itself for a connector that knows of one cache group only.
    is_one_group = has_window and seldom("disable_hybrid_kv_cache_manager", True)
    caching = draw("enable_prefix_caching", *([None] if is_cross else [True] * 3 + [is_ample]))
    if caching:
        # vLLM refuses each where it would mean nothing.
        if len(first.groups) > 1 and not has_window:
            draw("prefix_match_unit", None, block // 2 if is_ample else None, block // 2)
        retains = any(type(cache) not in (Attention, ChunkedLocal) for cache in caches_of(first))
        if retains and not is_one_group:
            hit = block * max(group.block_size for group in first.groups) // first.block_size
            draw("prefix_cache_retention_interval", None, None, None, NONE, hit, 2 * hit, 4 * hit)
        draw("enable_mamba_shared_prefix_checkpoint", None, True)
        if not policy and draw("cache_aware_admission_window", None, None, 2, 4):
            draw("cache_aware_admission_threshold", None, 0.0, 0.0)
    else:
        draw("mamba_cache_mode", None, None, "align")

    # A device's copies take their own time, so what it finds with them may not replay.
    may_offload = (
        caching and not is_cross and build.backend != "gpu" and not has_worker_processes(pinned)
    )
    may_offload = may_offload and "kv_transfer_config" not in pinned
    # A tier holds about as many blocks where vLLM makes them long.
    scale = max(1, first.block_size // 16)
    tiers = [scale * each for each in _OFFLOADING_GIB]
    wants_other = leaning.wants.get("kv_offloading_size") is False
    if is_ample and not (pinned.keys() & CONNECTOR_SETTINGS or wants_other):
        draw("kv_offloading_size", None, scale * _AMPLE_GIB if may_offload else None)
    elif may_offload and draw("kv_offloading_size", *[None] * 4, random.choice(tiers)):
        draw("kv_transfer_config", None, *[_offloading_options(random)] * 3)
    elif build.has_core_process and "kv_offloading_size" not in pinned and not (pools or is_cross):
        connectors = [_scripted_connector(random)] * 3
        # The simple offloader counts by a group of full attention.
        has_attention = any(type(cache) is Attention for cache in caches_of(first))
        if may_offload and has_attention:
            connectors += [
                _simple_offloader(random, tiers),
                _simple_offloader(random, tiers),
                _both_offloaders(random, tiers),
            ]
        if build.backend != "gpu" and "sync" in build.fronts and not has_worker_processes(pinned):
            connectors += [_nixl(random)] * 2 * leaning.may_pair
        # They say little of a real runner, so there they get less of the time.
        draw("kv_transfer_config", *[None] * (14 if build.backend == "sim" else 30), *connectors)
    if "kv_transfer_config" in settings:
        draw("max_num_inflight_kv_loads", 1, 2, *[None] * 6)
        draw("max_async_kv_loads_per_step", 1, *[None] * 4)

    # A server keeps statistics. They slow a step down, and so only some engines do.
    if (
        build.has_core_process
        and draw("disable_log_stats", *[None] * (1 if is_served else 3), False) is False
    ):
        if draw("kv_cache_metrics", None, True):
            draw("kv_cache_metrics_sample", 1.0)
        draw("enable_logging_iteration_details", None, True)
        draw("enable_mfu_metrics", None, True)
        if speculation:
            draw("per_request_spec_decode_metrics", None, "detailed")
    if build.has_core_process and caching:
        draw("kv_events_config", *[None] * 3, {"enable_kv_cache_events": True, "publisher": "null"})

    if first.blocks and not pinned.get(EXTENSIBLE_CACHE):
        in_flight = budget * (depth if isinstance(depth, int) else 1)
        sizes = Sizes(block, length, in_flight, drafts, bool(caching))
        # About the smallest pool that vLLM accepts: one request of the greatest length, and on V1
        # the null block.
        one = -(-length // block) if is_one_group else blocks_for_one(first, sizes)
        one += build.has_core_process
        # One block too few probes where vLLM draws the line.
        few: tuple[int, ...] = (1, 2, one // 2)
        spare = (0, *few) if is_tight and build.has_core_process else few
        spare = spare if is_tight else (-1, 0, *few, one // 2, one, one, 2 * one, batch * one)
        spare = (one, 6 * one, 6 * one) if speaks else (3 * one,) if is_ample else spare
        draw(
            "num_gpu_blocks_override",
            *((one + 2 * batch,) if is_wide else (one + s for s in spare)),
        )
    if build.backend != "gpu" and first.model_takes_adapters and seldom("enable_lora", True):
        draw("max_cpu_loras", None, size("max_loras", 1, 2) + 1)
    if first.encoder_cache:
        draw("encoder_cache_size", None, block + 2, 2 * block, 3 * block)
        draw("mm_processor_cache_gb", None, None, 0, *_IMAGE_CACHE_GIB)
        if not caching or budget >= _LARGEST_IMAGE:
            draw("disable_chunked_mm_input", None, True)
    elif first.model_has_tokenizer:
        if not is_served:
            draw("skip_tokenizer_init", None, None, None, False)
        seldom("enable_prompt_embeds", True)
    for name, values in build.plain.settings.items():
        share = _NEW_SHARE if name in build.plain.new else _PLAIN_SHARE
        if random.random() < (_FAVOURED_SHARE if name in leaning.favoured else share):
            draw(name, *(NONE if each is None else each for each in values))
    return {**settings, **pinned}


def may_draw_connector(settings: Settings, backend: str) -> bool:
    with_stand_ins = () if backend == "gpu" else (NIXL, NIXL_PUSH, SIMPLE_OFFLOADER)
    return connectors_in(settings) <= {None, SCRIPTED_CONNECTOR, *with_stand_ins}


def _scripted_connector(random: Random) -> dict[str, object]:
    options = ("fails_to_the_end", "promises_frees")
    return {
        "kv_connector": SCRIPTED_CONNECTOR,
        "kv_role": random.choice(("kv_both", "kv_consumer")),
        "kv_load_failure_policy": random.choice(("fail", "recompute")),
        "kv_connector_extra_config": {name: True for name in options if random.random() < 0.3},
    }


def _nixl(random: Random) -> dict[str, object]:
    config: dict[str, object] = {"kv_connector": random.choice((NIXL, NIXL_PUSH))}
    config["kv_load_failure_policy"] = random.choice(("fail", "recompute"))
    # With vLLM's own time-outs, one wait takes hundreds of steps.
    options: dict[str, object] = {"decoder_kv_blocks_ttl": 40} if random.random() < 0.9 else {}
    lesser = {"engine_ttl": 20, "mamba_checkpoint_backoff": True}
    options |= {name: value for name, value in lesser.items() if random.random() < 0.25}
    return config | {"kv_connector_extra_config": options}


def _simple_offloader(random: Random, tiers: list[float]) -> dict[str, object]:
    room = int(random.choice(tiers[1:]) * 2**30)
    options = {"cpu_bytes_to_use": room, "lazy_offload": random.random() < 0.3}
    return {
        "kv_connector": SIMPLE_OFFLOADER,
        "kv_role": "kv_both",
        "kv_connector_extra_config": options,
    }


def _both_offloaders(random: Random, tiers: list[float]) -> dict[str, object]:
    options = {"cpu_bytes_to_use": int(random.choice(tiers[1:]) * 2**30)}
    other = {"kv_connector": OFFLOADER, "kv_role": "kv_both", "kv_connector_extra_config": options}
    both = {"connectors": random.sample([_simple_offloader(random, tiers), other], 2)}
    return {
        "kv_connector": MULTI_CONNECTOR,
        "kv_role": "kv_both",
        "kv_connector_extra_config": both,
    }


def _offloading_options(random: Random) -> dict[str, object]:
    options = {
        "blocks_per_chunk": 2,
        "eviction_policy": "arc",
        "offload_prompt_only": False,
        "self_describing_kv_events": True,
        "store_threshold": 2,
        "sync_load_budget_bytes": 1 << 30,
    }
    names = random.sample(sorted(options), random.randint(1, 2))
    policy = {"kv_load_failure_policy": "recompute"} if random.random() < 0.6 else {}
    chosen = {name: options[name] for name in names}
    if "store_threshold" not in chosen and random.random() < 0.25:
        # The tier that keeps its blocks in this process, with no thread that polls it.
        tiers = {"secondary_tiers": [{"type": "example"}], "tier_poll_interval_s": 0}
        chosen |= {"spec_name": "TieringOffloadingSpec", **tiers}
    return {"kv_connector_extra_config": chosen, **policy}


def _drafters(random: Random, first: Profile) -> list[dict[str, object]]:
    most = random.randint(1, 3)
    lengths: dict[str, object] = {"num_speculative_tokens": most}
    if random.random() < 0.3:
        # A request gets fewer drafts, or none, as others join its batch.
        by_batch = [[1, 1, most], [2, 2, most // 2], [3, _WIDE, most - 1]]
        lengths["num_speculative_tokens_per_batch_size"] = by_batch
    heads = ["mtp"] * 2 * first.has_mtp_head + ["eagle"] * first.fits_eagle_head
    ngram = {"method": "ngram", **lengths, "prompt_lookup_max": 2}
    return [ngram, *({"method": head, **lengths} for head in heads)]
