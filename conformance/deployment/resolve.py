"""Map a `vllm serve` configuration to a preset and settings with the same caches and features."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from conformance.check.caches import caches_of
from conformance.drive.served import (
    AMOUNTS,
    BLOCK,
    CONNECTOR,
    FEATURES,
    SPECULATION,
    Connector,
    Served,
    ServeLine,
    without_text,
)
from conformance.drive.setup import Setup
from conformance.errors import EngineError
from conformance.observation.profile import SCRIPTED_CONNECTOR, Profile
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.trace import values
from conformance.trace.model import LATENT_PRESETS, PRESETS_WITH_EAGLE, WITH_AUDIO, Settings, Trace
from conformance.triage.needs import traits

OFFLOADING, STAGES = "kv_offloading_size", "pipeline_parallel_size"
_OPTIONS, _OFFLOADER = "kv_connector_extra_config", "OffloadingConnector"
_OF_OFFLOADING = (
    "blocks_per_chunk",
    "eviction_policy",
    "offload_prompt_only",
    "store_threshold",
    "sync_load_budget_bytes",
)
_WITH_MTP = ("qwen3-next", *LATENT_PRESETS[:2])
_MOST_OFFLOADED_GIB = 1.0  # for a log of requests, which runs on the deployment's own model


class Doubt(NamedTuple):
    """A reason why the deployment may have traits that could not be detected."""

    about: tuple[str, ...]  # patterns of traits
    reason: str


class Deployment(NamedTuple):
    model: str
    settings: Settings  # at the deployment's real sizes
    profile: Profile
    sees_images: bool
    preset: str  # with the same kinds of cache
    features: Settings  # for that preset, at small sizes, with vLLM's defaults spelled out
    notes: tuple[str, ...]
    traits: frozenset[str]  # all that a fixture's `needs` and `takes` may ask of it
    doubts: tuple[Doubt, ...]
    # An engine runs one connector, so each has its own settings. `features` has the first's.
    connectors: tuple[Settings, ...]

    @property
    def sizes(self) -> Settings:
        """The sizes that vLLM resolved, without the KV cache's, which depends on the device."""
        profile = self.profile
        return {
            "block_size": profile.block_size,
            "max_model_len": profile.max_model_len,
            "max_num_seqs": profile.slots,
            "max_num_batched_tokens": profile.token_budget,
        }

    @property
    def features_by_connector(self) -> list[Settings]:
        rest = {k: v for k, v in self.features.items() if k not in (OFFLOADING, CONNECTOR)}
        return [rest | each for each in self.connectors] or [rest]


def layers_of(profile: Profile) -> set[str]:
    caches = caches_of(profile)
    kinds = {cache.kind if cache.grows else cache.layer for cache in caches}
    shapes = {"one cache group": len(caches) == 1, "Mamba alone": kinds == {"Mamba"}}
    return kinds | set(filter(shapes.get, shapes))


def resolve(engine: SupervisedEngine, line: ServeLine) -> Deployment:
    """`engine` should use the `sim` backend, which needs a model's config and no weights."""
    with values.at("--config"):
        served: Served = engine.serve_settings(line)
    profile, unread = _own_profile(engine, served)
    settings, preset = dict(served.settings), _preset_for(profile, served, engine.build.presets)
    features = {
        name: AMOUNTS.get(name, value)
        for name, value in settings.items()
        if name in FEATURES and (value or name not in AMOUNTS)
    }
    # vLLM may switch these off as it builds the model, so they are read from the engine.
    features["enable_prefix_caching"] = profile.caches_prefixes
    features["enable_chunked_prefill"] = profile.chunks_prompts
    if served.speculation:
        features[SPECULATION] = _drafter(served.speculation, preset)
        settings[SPECULATION] = _drafter(served.speculation, preset, is_own_model=True)
    stand_ins = [_stand_in(each, served.load_failure_policy) for each in served.connectors]
    small = [
        each | {OFFLOADING: AMOUNTS[OFFLOADING]} if OFFLOADING in each else each
        for each in stand_ins
    ]
    if stand_ins:
        settings, features = settings | stand_ins[0], features | small[0]
    # Speculation or pipeline stages may change this default, so an engine starts with them.
    engine.start(Setup(preset, "sync", features | {"block_size": BLOCK, "max_model_len": 64}))
    features.setdefault("async_scheduling", engine.profile.schedules_ahead)
    has = {*served.traits, *layers_of(profile), *_connector_traits(served)}
    if served.latent_attention:
        has.add(f"{served.latent_attention} latent attention")
    has.update(trait for each in (*small, {}) for trait in traits(Trace((), features | each)))
    return Deployment(
        served.model,
        settings,
        profile,
        served.sees_images,
        preset,
        features,
        tuple(_notes(served, unread, preset)),
        frozenset(has),
        tuple(_doubts(line, served, unread, profile)),
        tuple(small),
    )


def _own_profile(engine: SupervisedEngine, served: Served) -> tuple[Profile, tuple[str, ...]]:
    """The deployment's profile, and the settings left out of it. No connector is started."""
    # Pipeline stages change no kind of cache, and are slow to start.
    settings = served.limits | {k: v for k, v in served.settings.items() if k != STAGES}
    if others := {name: value for name, value in served.others.items() if value is not None}:
        with suppress(EngineError):
            engine.start(Setup(served.model, "sync", settings | others))
            return engine.profile, served.unread
    try:
        engine.start(Setup(served.model, "sync", settings))
    except EngineError as error:
        raise EngineError(without_text(str(error), settings)) from None
    return engine.profile, tuple(sorted((*served.unread, *others)))


def _stand_in(connector: Connector, policy: str | None) -> Settings:
    transfer: Settings = {"kv_load_failure_policy": policy} if policy == "recompute" else {}
    if _OFFLOADER not in connector.names:
        return {
            CONNECTOR: {"kv_connector": SCRIPTED_CONNECTOR, "kv_role": connector.role, **transfer}
        }
    options: Any = connector.options
    if kept := {key: options[key] for key in _OF_OFFLOADING if key in options}:
        transfer[_OPTIONS] = kept
    size: Settings = {OFFLOADING: min(_offloaded_gib(connector), _MOST_OFFLOADED_GIB)}
    return size | {CONNECTOR: transfer} if transfer else size


def _offloaded_gib(connector: Connector) -> float:
    asked = connector.options.get("cpu_bytes_to_use")
    return asked / 2**30 if isinstance(asked, int | float) and asked > 0 else _MOST_OFFLOADED_GIB


def _connector_traits(served: Served) -> Iterator[str]:
    for connector in served.connectors:
        yield from connector.names
        yield f"kv_load_failure_policy={served.load_failure_policy}"
        for name, value in connector.options.items():
            yield from (name, f"{name}=true") if value else (f"{name}=false",)
            yield from (f"{name}={value}",) if isinstance(value, str) else ()


def _notes(served: Served, unread: tuple[str, ...], preset: str) -> Iterator[str]:
    yield from served.notes
    for connector in served.connectors:
        if _OFFLOADER not in connector.names:
            yield f"the scripted connector stands for {connector.name}, and may do more than that"
        elif _offloaded_gib(connector) > _MOST_OFFLOADED_GIB:
            yield f"offloading gets 1 MiB here, or {_MOST_OFFLOADED_GIB:g} GiB to replay a log"
    if len(served.connectors) > 1:
        yield "its connectors are tried one at a time, and a search or a replay has only the first"
    if served.speculation and "num_speculative_tokens" not in served.speculation:
        yield "the drafter's own config was not fetched, so one draft a step is assumed"
    if unread:
        yield f"these settings could not be read here, and may bear on any bug: {', '.join(unread)}"
    if left_out := [name for name in served.left_out if name not in unread]:
        yield f"the small engine goes without these settings: {', '.join(left_out)}"
    yield f"the preset {preset} stands for its model, with the same kinds of cache"


def _doubts(
    line: ServeLine, served: Served, unread: tuple[str, ...], profile: Profile
) -> Iterator[Doubt]:
    if unread:
        yield Doubt(("*",), f"{', '.join(unread)} could not be read")
    if not all(connector.names for connector in served.connectors):
        about: tuple[str, ...] = ("*Connector", "*offload*", "sync_load_*", "one cache group")
        yield Doubt(about, "its connector's class was not loaded")
    if "reasoning_parser" in served.traits:
        yield Doubt(("reasoning_parser=*",), "its reasoning parser may share that one's code")
    method = served.speculation.get("method")
    if method in ("head", "model"):
        about = ("sliding window", "chunked local", *["Mamba"] * (method == "model"))
        yield Doubt(about, "its drafter, which was not fetched, has layers of its own")
    if method not in (None, "ngram") and "async_scheduling" not in served.settings:
        yield Doubt(("async_scheduling=*",), "that default may depend on its drafter")
    if profile.matches_inside_blocks and "Mamba" in layers_of(profile):
        yield Doubt(("prefix_match_unit",), "its prefix hits may end inside a block all the same")
    if line.environment.get("VLLM_BATCH_INVARIANT", "0") != "0":
        about = ("enable_prefix_caching=false",)
        yield Doubt(about, "batch invariance switches prefix caching off with some kernels")


def _preset_for(profile: Profile, served: Served, presets: tuple[str, ...]) -> str:
    layers = layers_of(profile)
    if "cross-attention" in layers:
        return WITH_AUDIO
    if served.latent_attention and layers.isdisjoint({"sliding window", "chunked local"}):
        dense, sparse, hybrid, _ = LATENT_PRESETS
        preset = (
            hybrid if "Mamba" in layers else dense if served.latent_attention == "dense" else sparse
        )
        if preset in presets:
            return preset
    if "Mamba" not in layers:
        if "sliding window" in layers:
            return "gemma4" if len({group.block_size for group in profile.groups}) > 1 else "gemma3"
        return "llama4" if "chunked local" in layers else "llama"
    if not any(cache.grows for cache in caches_of(profile)):
        return "mamba2"
    if profile.has_delta_net:
        return "qwen3.5" if served.sees_images and not served.speculation else "qwen3-next"
    return "nemotron-h"


def _drafter(speculation: Settings, preset: str, is_own_model: bool = False) -> Settings:
    """A drafter that has a KV cache maps to the preset's EAGLE or MTP head, others to n-grams."""
    drafter = {"num_speculative_tokens": 1} | speculation
    head = "eagle" if preset in PRESETS_WITH_EAGLE else None
    if preset in _WITH_MTP and (not head or drafter["method"] == "mtp"):
        head = "mtp"
    if is_own_model:
        head = "mtp" if drafter["method"] == "mtp" else None
    if head and drafter["method"] not in ("ngram", "lookup"):
        return drafter | {"method": head}
    return drafter | {"method": "ngram", "prompt_lookup_max": 2}
