"""The checks that take another run: a request alone, the traffic again, or a plainer engine.

Each is named after its invariant, and comes after the drain of a run that has had no error.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from conformance.check.caches.attention import Attention
from conformance.check.invariants import (
    cache_reuse,
    output_isolation,
    returns_to_rest,
    setting_neutrality,
)
from conformance.check.invariants.returns_to_rest import Suspects
from conformance.drive.observable import CONNECTOR_SETTINGS
from conformance.errors import BadInput, SettingsRefused, Unsupported
from conformance.observation.events import Output
from conformance.observation.profile import Profile
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import in_engine_server
from conformance.run.handle import Handle
from conformance.run.run import AtRest, LoneRun, Run
from conformance.trace.model import Settings

IsDue = Callable[[Suspects], bool]
ALONE, AGAIN = "output-isolation", "returns-to-rest"
PLAIN_ANSWERS, PLAIN_HITS = "setting-neutrality", "cache-reuse"
EXPERIMENTS = frozenset({ALONE, AGAIN, PLAIN_ANSWERS, PLAIN_HITS})
_NOT_NEUTRAL = ("dtype", "replayssm", "block_size", "max_num_seqs", "encoder_cache_size", "_memory")
_OF_OTHER_CONFIGS = {
    *CONNECTOR_SETTINGS,
    *("speculative_config", "tensor_parallel_size", "pipeline_parallel_size", "mamba_cache_mode"),
    *("distributed_executor_backend", "kv_events_config", "per_request_spec_decode_metrics"),
    *("data_parallel_size", "dp_sync_interval", "enforce_eager"),
}
_OF_CONNECTORS = {*CONNECTOR_SETTINGS, "max_num_inflight_kv_loads", "max_async_kv_loads_per_step"}
_OF_DRAFTS = {"speculative_config", "per_request_spec_decode_metrics"}


class Suspicions:
    """A search repeats an example only if it leaves more somewhere than any that it repeated."""

    def __init__(self) -> None:
        self._tried: Counter[str] = Counter()

    def is_due(self, suspects: Suspects) -> bool:
        if is_due := any(left > self._tried[name] for name, left in suspects.items()):
            self._tried |= Counter(
                {name: 4 * left if left > 3 else left for name, left in suspects.items()}
            )
        return is_due


class Experiments:
    def __init__(self, engine: SupervisedEngine, run: Handle, found: AtRest) -> None:
        self._engine, self._run, self._found = engine, run, found

    def make(self, names: Collection[str], is_due: IsDue) -> None:
        found, run = self._found, self._run
        for lone_run in found.lone_runs if ALONE in names else ():
            self._compare_alone(lone_run)
        if found.suspects and is_due(found.suspects):
            self._repeat()
        if PLAIN_ANSWERS in names and found.lone_runs and not run.sightings:
            self._compare_answers()
        if PLAIN_HITS in names and len(found.calm_hits) > 1 and not run.sightings:
            for without, settings in _plainer(run.profile, self._engine.setup.settings):
                self._compare_hits(without, settings)

    def _compare_alone(self, lone_run: LoneRun) -> None:
        run, (alone, lone) = self._run, run_alone(self._engine, lone_run)
        for signature, sighting in lone.sightings.items():
            run.sightings.setdefault(signature, replace(sighting, transition=-1))
        if alone is None:
            run.reached["outputs not compared: the lone run failed"] += 1
        else:
            run.reached["outputs compared"] += 1
            run.note(output_isolation.compare(lone_run.request, alone, run.profile.tolerance), True)

    def _repeat(self) -> None:
        run = self._run
        run.reached["traffic repeated, to see whether it returns to rest"] += 1
        repeating = partial(
            in_engine_server.repeat, ops=tuple(run.ops), suspects=self._found.suspects
        )
        if counted := Handle(self._engine).call(repeating):
            run.note(returns_to_rest.check(*counted), True)

    def _compare_answers(self) -> None:
        run, engine = self._run, self._engine
        with self._on(
            plain_settings(engine.setup.settings, engine.build.plain.of_scheduling)
        ) as is_on:
            for lone_run in self._found.lone_runs if is_on else ():
                with suppress(Unsupported):
                    if reference := run_alone(engine, lone_run)[0]:
                        run.reached["outputs compared with a plain engine's"] += 1
                        request, tolerance = lone_run.request, run.profile.tolerance
                        run.note(setting_neutrality.compare(request, reference, tolerance), True)

    def _compare_hits(self, without: str, settings: Settings) -> None:
        run = self._run
        with self._on(settings, self._engine.setup.front) as is_on, suppress(BadInput):
            playing = partial(in_engine_server.calm_hits, ops=tuple(run.ops))
            if is_on and (plain := Handle(self._engine).call(playing)):
                run.reached[f"hits compared with those without {without}"] += 1
                run.note(
                    cache_reuse.compare(run.profile, self._found.calm_hits, plain, without), True
                )

    @contextmanager
    def _on(self, settings: Settings, front: str = "sync") -> Iterator[bool]:
        engine = self._engine
        with engine.detour():
            try:
                engine.start(engine.setup._replace(front=front, settings=settings))
            except (SettingsRefused, Unsupported):
                self._run.reached["plainer engines that did not start"] += 1
                yield False
            else:
                yield True


def run_alone(engine: SupervisedEngine, lone_run: LoneRun) -> tuple[Output | None, Handle]:
    """The same request on the emptied engine. It has no output if that run fails."""
    lone = Handle(engine)
    return lone.call(partial(Run.play_alone, lone_run=lone_run)), lone


def plain_settings(settings: Settings, of_scheduling: frozenset[str]) -> Settings:
    """Those of the model stay, and so do those that set a size or a precision."""
    gone = {name for name in of_scheduling if not any(part in name for part in _NOT_NEUTRAL)}
    kept = _without(settings, gone | _OF_OTHER_CONFIGS | {"mamba_block_size"})
    return kept | {"enable_prefix_caching": False, "async_scheduling": False}


def _plainer(profile: Profile, settings: Settings) -> Iterator[tuple[str, Settings]]:
    if profile.pairing:
        return
    if profile.connector:
        yield "the connector", _without(settings, _OF_CONNECTORS)
    # Any other group keeps only some positions, and a head moves those.
    if profile.has_drafter_cache and all(group.kind == Attention.kind for group in profile.groups):
        yield cache_reuse.HEAD, _without(settings, _OF_DRAFTS)
    # By default a window keeps only some of its blocks for later prompts, and does so on purpose.
    keeps_all = settings.get("prefix_cache_retention_interval", 0) is None
    if keeps_all and any(group.kind == "sliding window" for group in profile.groups):
        rest = _without(settings, {"num_gpu_blocks_override", "prefix_cache_retention_interval"})
        yield "the window", rest | {"disable_hybrid_kv_cache_manager": True}


def _without(settings: Settings, names: set[str]) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}
