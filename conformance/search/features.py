"""The features that a search brings together on purpose, and how it knows that one was at work."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from conformance.check.caches import caches_of
from conformance.check.caches.local import Local
from conformance.check.caches.mamba import FixedState
from conformance.observation.profile import ANY_CONNECTOR, Feature, Profile

_Test = Callable[[Profile], object]


def _has(*features: Feature) -> _Test:
    return lambda profile: profile.features.issuperset(features)


def has_state(profile: Profile) -> bool:
    return any(isinstance(cache, FixedState) for cache in caches_of(profile))


def has_window(profile: Profile) -> bool:
    return any(isinstance(cache, Local) for cache in caches_of(profile))


def _offloads(profile: Profile) -> bool:
    return profile.offloads or profile.connector == ANY_CONNECTOR


class Searched(NamedTuple):
    situations: tuple[str, ...] = ()  # any one shows it at work. With none, it is whenever it is on
    is_on: _Test = lambda _: True
    # What it wants of the settings that are drawn: any value, none, or one with this in its text.
    wants: Mapping[str, bool | str] = {}
    fits: _Test = lambda _: True  # the model, by its first engine


_CACHING = {"enable_prefix_caching": True}
_SAMPLING = {"runner": False}
_TEXT: dict[str, bool | str] = {"skip_tokenizer_init": "False", **_SAMPLING}
_FAILURES = ("offloading: failed load", "offloading: failed store", "pair: copy fails")
PAIR = "prefill and decode"
ASYNC_FRONT, WORKERS = "async front", "several workers"
FEATURES = {
    "prefix hit": Searched(("prefix cache hit",), lambda p: p.caches_prefixes, _CACHING),
    "hit inside a block": Searched(
        ("prefix cache hit: inside a block",),
        lambda p: p.matches_inside_blocks,
        {"prefix_match_unit": True, **_CACHING},
        lambda p: len(p.groups) > 1 and not has_window(p),
    ),
    "chunked prefill": Searched(
        ("prompts chunked",), lambda p: p.chunk < p.longest_prompt, {"enable_chunked_prefill": True}
    ),
    "preemption": Searched(("preemption",), lambda p: p.max_num_seqs > 1),
    "priority": Searched(
        ("add: beside another priority",),
        lambda p: p.policy == "priority",
        {"scheduling_policy": True},
    ),
    "async scheduling": Searched((), lambda p: p.schedules_ahead, {"async_scheduling": True}),
    "speculation": Searched(
        ("drafts verified",), lambda p: p.speculates, {"speculative_config": True, **_SAMPLING}
    ),
    "draft head": Searched(
        ("drafts verified",),
        lambda p: p.has_drafter_cache,
        {"speculative_config": "mtp|eagle", **_SAMPLING},
        lambda p: p.has_mtp_head or p.fits_eagle_head,
    ),
    "Mamba": Searched((), has_state, {}, has_state),
    "local attention": Searched(
        ("blocks left behind",), has_window, {"disable_hybrid_kv_cache_manager": False}, has_window
    ),
    "offloading": Searched(
        ("offloading: load", "connector: later load"),
        _offloads,
        {"kv_offloading_size": True, **_CACHING},
    ),
    "remote load": Searched(
        ("connector: later load", "connector: load at once"),
        _has(Feature.SCRIPT, Feature.SAMPLING),
        {"kv_offloading_size": False, "kv_transfer_config": "Scripted", **_SAMPLING},
    ),
    PAIR: Searched(
        ("pair: copy ends",),
        _has(Feature.PAIR),
        {"kv_offloading_size": False, "kv_transfer_config": "Nixl", **_SAMPLING},
    ),
    "failed transfer": Searched(
        (*_FAILURES, "connector: failed load", "connector: failed block"),
        lambda p: not p.features.isdisjoint({Feature.FAILING_COPIES, Feature.HELD_TRANSFERS}),
        {"kv_transfer_config": True},
    ),
    "adapters": Searched(
        ("add: an adapter",),
        _has(Feature.ADAPTERS),
        {"enable_lora": True},
        lambda p: p.model_takes_adapters,
    ),
    "images": Searched(("add: images",), _has(Feature.IMAGES), {}, lambda p: p.encoder_cache),
    "embeddings": Searched(
        ("add: embeddings alone", "add: embeddings among tokens"),
        _has(Feature.EMBEDS),
        {"enable_prompt_embeds": True},
        lambda p: not p.encoder_cache,
    ),
    "pooling": Searched((), _has(Feature.POOLING), {"runner": True}),
    "grammar": Searched(("add: a grammar",), _has(Feature.TEXT), _TEXT),
    "stop string": Searched(("add: a stop string",), _has(Feature.TEXT, Feature.LATE_STOP), _TEXT),
    "stop token": Searched(("ended: stop",), _has(Feature.SAMPLING), _SAMPLING),
    "session": Searched(("session resumed",), _has(Feature.RESUMABLE), _SAMPLING),
    "parallel sampling": Searched(
        ("add: n above 1",), lambda p: p.max_num_seqs > 1 and not p.pools, _SAMPLING
    ),
    "salt": Searched(("add: a salt",), _has(Feature.SALT)),
    "logprobs": Searched(("add: logprobs",), _has(Feature.PARAMS, Feature.SAMPLING), _SAMPLING),
    "prompt logprobs": Searched(
        ("add: prompt_logprobs",), _has(Feature.PARAMS, Feature.SAMPLING), _SAMPLING
    ),
    "cache events": Searched(
        ("cache events",), _has(Feature.ROUTING), {"kv_events_config": True, **_CACHING}
    ),
    "statistics": Searched(
        ("statistics: counted",), _has(Feature.STATISTICS), {"disable_log_stats": "False"}
    ),
    ASYNC_FRONT: Searched((), _has(Feature.STREAMS)),
    WORKERS: Searched((), lambda p: p.workers > 1),
    "abort": Searched(
        ("abort: waiting", "abort: mid-prefill", "abort: decoding", "abort: preempted")
    ),
    "reset": Searched(("reset_prefix_cache",), _has(Feature.CACHE_RESET)),
    "pause": Searched(("pause",), _has(Feature.PAUSE)),
    "sleep": Searched(("pause: sleep at level 1", "pause: sleep at level 2"), _has(Feature.SLEEP)),
    "reused ID": Searched(("add: ID used again",)),
}
# vLLM's pooling runner samples nothing. It allows all else together, even what we cannot drive.
APART = {
    frozenset({"pooling", other})
    for other in (
        *("speculation", "draft head", "grammar", "stop string", "stop token", "session"),
        *("parallel sampling", "logprobs", "prompt logprobs"),
    )
}


def switched_on(profile: Profile) -> list[str]:
    return [name for name, feature in FEATURES.items() if feature.is_on(profile)]


def at_work(profile: Profile, reached: Mapping[str, int]) -> list[str]:
    return [
        name
        for name in switched_on(profile)
        if not (situations := FEATURES[name].situations) or any(map(reached.get, situations))
    ]


def wants_of(names: list[str]) -> dict[str, bool | str] | None:
    """None if two of them want one setting in ways that cannot both be had."""
    wants: dict[str, bool | str] = {}
    for name in names:
        for setting, want in FEATURES[name].wants.items():
            had = wants.setdefault(setting, want)
            if had is True and want:
                wants[setting] = want
            elif had != want and not (want is True and had):
                return None
    return wants
