"""For each feature of an engine, a few operations, and the situations that they must reach."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from conformance.check.invariants import skipped
from conformance.observation.facts import Image
from conformance.observation.profile import ANY_CONNECTOR, Feature, Profile
from conformance.run.experiments import ALONE, PLAIN_ANSWERS
from conformance.trace.model import SIMPLE_OFFLOADER, Settings, connector_in
from conformance.trace.ops import (
    AT_ONCE,
    Add,
    Append,
    EndInput,
    FailCopy,
    Finish,
    HandOver,
    Op,
    Prefix,
    ResetPrefixCache,
    Step,
)

_Ops = tuple[Op, ...]
# A head's group gives up a hit's last block, and offloading may store several blocks as one.
_BLOCKS = 4
_STEPS_TO_STORE = 6
_HOST_GIB = 2**-6
# Each may leave no room for an effect.
_LIMITS = {
    "encoder_cache_size",
    "enable_chunked_prefill",
    "kv_cache_memory_bytes",
    "long_prefill_token_threshold",
    "long_prefill_token_threshold_adaptive",
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "num_gpu_blocks_override",
    "prefix_cache_retention_interval",
    "watermark",
}
_OPTIONS, _HOST_BYTES = "kv_connector_extra_config", "cpu_bytes_to_use"
_OFFLOADING_LIMITS = {"blocks_per_chunk", "lazy_offload", "store_threshold"}


class Effect(NamedTuple):
    name: str
    expected: str
    situations: tuple[str, ...]  # as `reach` counts them
    operations: Callable[[Profile], _Ops]
    experiments: tuple[str, ...] = ()

    def missing_from(self, reached: Mapping[str, int]) -> tuple[str, ...]:
        return tuple(each for each in self.situations if not reached.get(each))


def effects_of(profile: Profile, settings: Settings) -> Iterator[Effect]:
    features = profile.features
    if profile.caches_prefixes:
        hit = "a prompt that comes again should hit the cache"
        yield Effect("prefix caching", hit, ("prefix cache hit",), _ask_again)
    reload = "a prompt should be stored, and loaded once only the host has it"
    if profile.offloads:
        yield Effect("offloading", reload, ("offloading: store", "offloading: load"), _reload)
        if Feature.FAILING_COPIES in features:
            failure = "a store that is made to fail should be seen to"
            yield Effect("failing copies", failure, ("offloading: failed store",), _fail_a_store)
    elif connector_in(settings) == SIMPLE_OFFLOADER:
        yield Effect("simple offloading", reload, ("connector: later load",), _reload)
    elif profile.connector == ANY_CONNECTOR:
        lookup = "the connector should be asked about a new request"
        yield Effect("the connector", lookup, ("connector: lookup",), _ask_again)
    if profile.wave_interval:
        wave = "one rank's request should start a wave, which the others join and end"
        stages = ("ranks: one waits for another", "ranks: a wave ends")
        yield Effect("waves", wave, stages, lambda _: (Add("a", 1, 1), Step(rank=0)))
    if Feature.SCRIPT in features:
        ways = ("connector: later load", "connector: load at once", "connector: send")
        yield Effect("the scripted connector", "it should load and send", ways, _follow_a_script)
    if profile.pairing:
        name = f"NIXL {'push' if profile.pairing.pushes else 'pull'}"
        copied = ("connector: send", "pair: copy ends", "connector: later load")
        yield Effect(name, "a hand-over should copy the prompt's blocks", copied, _hand_over)
    if profile.speculates:
        drafts = "an answer that repeats itself should have drafts"
        yield Effect("speculation", drafts, ("drafts verified",), _answer_at_length)
    if Feature.IMAGES in features:
        reuse = "an image that comes again should not be encoded again"
        yield Effect("the encoder cache", reuse, ("encoder cache hit",), _show_an_image_twice)
    if Feature.RESUMABLE in features:
        resumes = "a session should go on from its next input"
        yield Effect("sessions", resumes, ("session resumed",), _resume_a_session)
    if "output-isolation" not in skipped(profile):
        alone = "an answer should be compared with that of the request alone"
        yield Effect("output comparison", alone, ("outputs compared",), _ask_again, (ALONE,))
    if "setting-neutrality" not in skipped(profile):
        plain = "an answer should be compared with a plain engine's"
        compared = ("outputs compared with a plain engine's",)
        yield Effect("the plain engine", plain, compared, _ask_again, (PLAIN_ANSWERS,))
    if Feature.STATISTICS in features:
        counts = "the scheduler and the front end should count a request"
        yield Effect(
            "statistics", counts, ("statistics: counted", "statistics: logged"), _ask_again
        )
    if Feature.ROUTING in features:
        yield Effect(
            "cache events", "a cached block should be announced", ("cache events",), _ask_again
        )


def with_room(settings: Settings, profile: Profile) -> Settings:
    """The same features, on an engine that is large enough for any of their operations."""
    roomy: dict[str, Any] = {name: settings[name] for name in settings if name not in _LIMITS}
    roomy["max_model_len"] = max(profile.max_model_len, 2 * _BLOCKS * _block(profile))
    if size := roomy.get("kv_offloading_size"):
        roomy["kv_offloading_size"] = max(size, _HOST_GIB)
    if options := roomy.get("kv_transfer_config", {}).get(_OPTIONS):
        options = {name: options[name] for name in options if name not in _OFFLOADING_LIMITS}
        if _HOST_BYTES in options:
            options[_HOST_BYTES] = max(int(options[_HOST_BYTES]), int(_HOST_GIB * 2**30))
        roomy["kv_transfer_config"] = roomy["kv_transfer_config"] | {_OPTIONS: options}
    return roomy


def _block(profile: Profile) -> int:
    return max(group.block_size for group in profile.groups)


def _prompt(profile: Profile) -> int:
    """It ends inside a block, and leaves room for a short answer."""
    return max(1, min(_BLOCKS * _block(profile) + 2, profile.longest_prompt - 2))


def _serve(*adds: Add) -> _Ops:
    return tuple(op for add in adds for op in (add, Finish(add.id)))


def _repeated(profile: Profile, name: str) -> Add:
    length = _prompt(profile)
    return Add(name, length, 1, prefix=Prefix("a", length))


def _ask_again(profile: Profile) -> _Ops:
    return _serve(Add("a", _prompt(profile), 1), _repeated(profile, "b"))


def _reload(profile: Profile) -> _Ops:
    stored = *_serve(Add("a", _prompt(profile), 1)), Step(_STEPS_TO_STORE)
    return *stored, ResetPrefixCache(), *_serve(_repeated(profile, "b"))


def _fail_a_store(profile: Profile) -> _Ops:
    return FailCopy(), *_serve(Add("a", _prompt(profile), 1)), Step(_STEPS_TO_STORE)


def _follow_a_script(profile: Profile) -> _Ops:
    later = Add("a", _prompt(profile), 1, remote=_block(profile), sends=True)
    return _serve(later, replace(later, id="b", load=AT_ONCE, sends=False))


def _hand_over(profile: Profile) -> _Ops:
    return Add("a", _prompt(profile), 2, prefill=True), HandOver("a"), Finish("a")


def _answer_at_length(profile: Profile) -> _Ops:
    """A real model's n-grams take an answer that repeats itself, which the penalties bring."""
    return _serve(Add("a", 2, max(1, min(12, profile.max_model_len - 2)), penalties=True))


def _show_an_image_twice(profile: Profile) -> _Ops:
    first = Add("a", 3, 1, images=(Image(1, 1, 1),))
    return _serve(first, replace(first, id="b"))


def _resume_a_session(profile: Profile) -> _Ops:
    return Add("a", 2, 1, resumable=True), Finish("a"), Append("a", 1), Finish("a"), EndInput("a")
