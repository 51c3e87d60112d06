"""Which invariants can be checked on a watched scheduler, and why the others cannot."""

from collections.abc import Iterator
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from conformance.errors import EngineError
from conformance.observation.profile import ANY_CONNECTOR, Feature, Group, Profile
from conformance.probes.names import has
from conformance.probes.v1.blocks import managers_of
from conformance.probes.v1.caches import groups_of
from conformance.probes.v1.connectors import any_connector
from conformance.probes.v1.profile import profile_of

NEVER_CHECKED = {
    **dict.fromkeys(
        ("output-isolation", "setting-neutrality", "returns-to-rest"), "it takes a second run"
    ),
    **dict.fromkeys(
        ("accounting", "cache-reuse", "fair-scheduling"), "it takes traffic that we generate"
    ),
}
_OF_BLOCKS = ("slot-count", "bounded-hold", "state-provenance")
_DEEPEST_PIPELINE = 4
_MODELLED_PARAMS = {
    *("attention_chunk_size", "sliding_window", "same_step_hits", "enable_prefix_caching"),
    *("num_speculative_blocks", "num_prefill_checkpoint_blocks"),
    *("prefill_checkpoint_alignment", "prefill_chunk_alignment"),
}
_UNUSED = {Feature.TURNS, Feature.STATISTICS, Feature.ROUTING, Feature.CENSUS}


def profile_and_skips(scheduler: Any, in_flight: int) -> tuple[Profile, dict[str, str]]:
    config, skips = scheduler.vllm_config, dict[str, str]()
    try:
        groups = groups_of(scheduler)
    except EngineError as unmodelled:
        # Of such a group, only the size of its blocks is read.
        groups = tuple(Group("attention", each.block_size) for each in managers_of(scheduler))
        skips |= dict.fromkeys(_OF_BLOCKS, str(unmodelled).partition(". ")[0])
    else:
        if unusual := next(_unusual(scheduler, groups), None):
            skips |= dict.fromkeys(_OF_BLOCKS, f"a cache with {unusual} is not modelled")
    if scheduler.connector and not any_connector.is_observable():
        raise EngineError("cannot observe a connector in this release")
    core = SimpleNamespace(vllm_config=config, scheduler=scheduler, batch_queue_size=in_flight)
    profile = profile_of(core, groups)
    if Feature.PROVENANCE not in profile.features:
        skips.setdefault("state-provenance", "this engine's drafter is not modelled")
    if config.model_config.is_encoder_decoder or config.model_config.is_diffusion:
        kind = "only models that decode token by token from their prompt are modelled"
        skips = dict.fromkeys((*_OF_BLOCKS, "progress"), kind) | skips
    if scheduler.connector or config.ec_transfer_config:
        skips["progress"] = "a connector takes its own time"
    if in_flight > _DEEPEST_PIPELINE:
        skips["progress"] = "so many steps in flight look like a stall"
    if config.parallel_config.data_parallel_size > 1:
        skips["progress"] = "data-parallel engines wait for one another"
    unused = _UNUSED | ({Feature.PROVENANCE} if "state-provenance" in skips else set())
    profile = profile._replace(
        features=profile.features - unused,
        connector=ANY_CONNECTOR if scheduler.connector else "",
        # Each of these would have the monitor follow what is not observed here.
        caches_prefixes=False,
        stream_interval=0,
        slots=0,
    )
    return profile, skips


def _unusual(scheduler: Any, groups: tuple[Group, ...]) -> Iterator[str]:
    """How a manager that we know may be set up as for none of the models that searches run."""
    if has("Scheduler.prefix_replay_tokens") and scheduler.prefix_replay_tokens:
        yield "a window that is computed anew after a hit"
    longest = scheduler.vllm_config.model_config.max_model_len
    if any(each.kind == "fixed state" and each.block_size < longest for each in groups):
        yield "several Mamba blocks for a request and no prefix caching"
    for manager in managers_of(scheduler) if has("ManagerConfig.params") else ():
        params = manager.manager_config.params
        for each in fields(params):
            if each.name not in _MODELLED_PARAMS and getattr(params, each.name) != each.default:
                yield each.name
