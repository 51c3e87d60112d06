"""Which engine serves the next example."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import NamedTuple

from conformance.drive.observable import NEED_OWN_WORKER
from conformance.drive.setup import Build, Setup
from conformance.drive.topology import (
    EXTENSIBLE_CACHE,
    RANKS,
    is_paired,
    is_small,
    needs_own_process,
    ranks_in,
)
from conformance.errors import SettingsRefused, SettingUnsupported, StartCrashed, Unsupported
from conformance.observation.profile import Profile
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run.remote import RemoteRun
from conformance.search.combinations import Combinations
from conformance.search.features import ASYNC_FRONT, FEATURES, PAIR, WORKERS, has_state, wants_of
from conformance.search.plan import Plan
from conformance.search.settings import (
    SIZES,
    Leaning,
    Room,
    as_deployed,
    draw_settings,
    first_settings,
    may_draw_connector,
)
from conformance.trace.model import ENGINE_FRONTS, Settings, Trace
from conformance.trace.settings import NONE
from conformance.triage.needs import traits
from conformance.versions import may_be_in_range


class _Pace(NamedTuple):
    steps: int  # that an engine serves: enough for its start to be a small share of the time
    ramp: int  # the first engines serve fewer, each this many more, so a short search meets many
    # One engine in so many has a core process, and one in so many has several workers. They are
    # slow to start and to step, and get about a quarter of the time together.
    core_every: int
    workers_every: int
    ranks_every: int = 0
    # On a device those take turns with engines that have CUDA graphs, as each costs a process.
    costly_every: int = 0
    costly_steps: int = 0  # that an engine with a process of its own serves


_PACES = {
    "sim": _Pace(150, 50, 70, 61, ranks_every=70, costly_steps=180),
    "cpu": _Pace(120, 60, 10, 0, ranks_every=30, costly_steps=200),
    "gpu": _Pace(400, 100, 0, 1, costly_every=24, costly_steps=3000),
}
# Where every engine takes a process and loads its model again.
_LARGE_ON_DEVICE = _Pace(4000, 4000, 0, 1, costly_every=3, costly_steps=4000)
# A long search meets many settings anyway, so its engines serve longer and it starts fewer.
_ENGINES_TO_LENGTHEN, _SERVERS_TO_LENGTHEN, _MOST_LENGTHENING = 2000, 40, 3
# The servers of earlier releases have many bugs that vLLM has fixed, and that no fixture records.
_SERVED_BY_DEFAULT = (">=0.36.0",)
_LONGER_IF_SERVED = 4  # an app, or a second rank, takes longer to start than one core
_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size")
# Pipeline stages change what the scheduler does, and tensor parallelism only who hears of it.
_SPLITS_IN_TURN = (*_SPLITS, _SPLITS[1])
_ROOMS: tuple[Room, ...] = ("any", "tight", "any", "any", "tight", "ample")
_MOST_REFUSALS = 3
_SHARE_OF_PAIRS = 0.15  # two engines take many transitions over one request
_DRAWS, _DRAWS_IF_SPREAD = 40, 6
_AIMS, _AIMS_IF_COSTLY = 4, 14  # features that an engine is drawn for
# A model with a state has all of attention's ways to go wrong, and more.
_WITH_STATE = 2


class _Shape(NamedTuple):
    front: str
    split: str | None = None
    is_as_deployed: bool = False

    def __str__(self) -> str:
        if self.is_as_deployed:
            return "CUDA graphs and vLLM's default cache mode"
        return f"{self.split} = 2" if self.split else f"the {self.front} front"


def fronts_to_draw(build: Build, of_baseline: tuple[str, ...]) -> tuple[str, ...]:
    is_served = may_be_in_range(build.version, _SERVED_BY_DEFAULT) and "http" in of_baseline
    return build.fronts if is_served else ENGINE_FRONTS


class EngineRota:
    def __init__(
        self,
        engine: SupervisedEngine,
        plan: Plan,
        fronts: tuple[str, ...],
        random: Random,
        combinations: Combinations,
        favoured: frozenset[str],
        on_crash: Callable[[StartCrashed], object],
        on_refusal: Callable[[SettingsRefused], bool],
    ) -> None:
        """Searches with consecutive seeds begin with different costly engines.

        `on_refusal` says whether the refusal is a finding.
        """
        models, front, pinned = (plan.model, *plan.more_models), plan.front, plan.pinned
        draws_only_sizes = plan.deployed_sizes is not None
        self._seed, self._combinations, self._favoured = plan.seed, combinations, favoured
        self.room: Room = "any"  # of the current engine
        self.aimed_at = 0  # how many features it was drawn for
        self.started = self._drawn_so_far = 1
        self.refused: Counter[str] = Counter()  # by vLLM's reason
        # For each feature that was drawn, the engines that started with it.
        self.started_with: Counter[str] = Counter()
        self.wants_tight = False
        self._transitions: Counter[bool] = Counter()  # by whether a pair of engines made them
        self._on_crash, self._on_refusal = on_crash, on_refusal
        self.firsts: dict[str, Profile] = {}
        self.notes: list[str] = []
        if unknown := engine.build.plain.unknown:
            self.notes.append(
                f"these are new to us, and their types cannot be drawn: {', '.join(unknown)}"
            )
        self._unfit: set[tuple[str, _Shape]] = set()
        self._beyond_backend: defaultdict[str, set[str]] = defaultdict(set)  # each model's settings
        # For each model, settings with the `repr` of a value.
        self._accepted: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self._shunned: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self._refusals: Counter[tuple[str, ...]] = Counter()
        self._engine, self._pinned, self._random = engine, pinned, random
        build = engine.build
        self._tunable = build.tunable & SIZES if draws_only_sizes else build.tunable
        is_large = build.backend == "gpu" and not all(is_small(each, build) for each in models)
        self._pace = _LARGE_ON_DEVICE if is_large else _PACES[build.backend]
        has_pair, has_ranks = is_paired(pinned), ranks_in(pinned) > 1
        fronts = ("async",) if has_ranks else fronts
        self._fronts = (front,) if front else fronts[:1] if has_pair else fronts
        # Fronts that cost alike, and share the time evenly.
        self._usual_fronts = self._fronts[:1] if build.has_core_process else self._fronts
        may_spread = not pinned.keys() & {*_SPLITS, *NEED_OWN_WORKER}
        may_spread &= not (draws_only_sizes or has_pair or has_ranks)
        can_split = may_spread and build.most_workers > 1
        self._may_have_ranks = may_spread and build.most_ranks > 1 and RANKS not in pinned
        self._may_have_ranks &= "async" in self._fronts
        self._splits = list(_SPLITS) if can_split and self._pace.workers_every else []
        random.shuffle(self._splits)
        self._phase = random.randrange(120)
        self._first_setups: dict[str, Setup] = {}
        unfit = 0
        for model in reversed(models):
            try:
                self._current = self._first_setups[model] = self._start_first(model)
            except StartCrashed as crash:
                on_crash(crash)
                self.notes.append(f"{model} was not searched, as its first engine crashed")
            except (SettingsRefused, Unsupported) as refusal:
                is_finding = isinstance(refusal, SettingsRefused) and on_refusal(refusal)
                unfit += not is_finding
                if not is_finding and (
                    not (plan.skips_unfit_models and pinned) or unfit == len(models)
                ):
                    raise
                self.notes.append(f"{model} was not searched, as {refusal}")
        self.models = tuple(model for model in models if model in self._first_setups)
        # The first engine is roomy, and there to be measured. One example is its share.
        self._steps_left = 1

    def spend(self, run: RemoteRun) -> None:
        # With no model to run, an add costs as much as a step.
        steps = run.transitions if self._engine.build.backend == "sim" else run.steps
        self._steps_left -= max(steps, 1)
        self._transitions[bool(run.profile.pairing)] += run.transitions

    @property
    def _may_pair(self) -> bool:
        return self._transitions[True] <= _SHARE_OF_PAIRS * self._transitions.total()

    def hurry(self) -> None:
        """It has shown only what was seen before."""
        self._steps_left //= 2

    def move_on(self) -> None:
        self._steps_left = 0

    @property
    def is_due(self) -> bool:
        return self._steps_left <= 0

    def start_next(self) -> None:
        if self.is_due:
            self._serve(self._drawn())
            self._drawn_so_far += 1
        self.start_current()

    def start_current(self) -> None:
        """Triage may have run others meanwhile."""
        self._engine.start(self._current)

    def start_like(self, trace: Trace) -> bool:
        """A stored trace's own engine, within what is pinned."""
        if trace.model not in self.models:
            return False
        assert trace.model
        front = trace.front if trace.front in self._fronts else self._fronts[0]
        within = self._within(front, trace.model)
        # Its run may have had another backend, or have pinned a connector of its user's.
        is_ours = may_draw_connector(trace.engine, within.backend)
        drawable = within.tunable if is_ours else within.tunable - {"kv_transfer_config"}
        settings = {name: value for name, value in trace.engine.items() if name in drawable}
        with suppress(Unsupported):
            return not self._why_not(Setup(trace.model, front, settings | self._pinned))
        return False

    def _within(self, front: str, model: str) -> Build:
        tunable = self._tunable - self._beyond_backend[model]
        return self._engine.build._replace(tunable=tunable, fronts=(front,))

    def _serve(self, setup: Setup) -> None:
        self._current, pace = setup, self._pace
        most, ramp = pace.steps, pace.ramp
        if needs_own_process(setup, self._engine.build):
            most, ramp = pace.costly_steps, 2 * ramp if pace.costly_every else pace.costly_steps
        most *= _LONGER_IF_SERVED if setup.front == "http" or ranks_in(setup.settings) > 1 else 1
        are_all_slow = self._fronts == ("http",) or ranks_in(self._pinned) > 1
        many = _SERVERS_TO_LENGTHEN if are_all_slow else _ENGINES_TO_LENGTHEN
        most *= min(_MOST_LENGTHENING, 1 + self.started // many)
        self._steps_left = min(most, self.started * ramp)
        self.started += 1

    def _start_first(self, model: str) -> Setup:
        engine, (front, *others), pinned = self._engine, self._usual_fronts, self._pinned
        try:
            engine.start(Setup(model, front, {**first_settings(engine.build), **pinned}))
        except SettingsRefused as refusal:
            self._on_refusal(refusal)
            engine.start(Setup(model, front, pinned))
        # A front that cannot start at all must be an error, and not pass for an unlucky draw.
        for other in others:
            engine.start(engine.setup._replace(front=other))
        self.firsts[model] = engine.profile
        return engine.setup

    def _next_shape(self) -> _Shape:
        turn, pace = self._drawn_so_far + self._phase, self._pace
        if pace.costly_every:
            return self._next_on_device()
        if self._splits and turn % pace.workers_every == 1:
            split = _SPLITS_IN_TURN[
                (turn // pace.workers_every + self._seed) % len(_SPLITS_IN_TURN)
            ]
            shape = _Shape(self._random.choice(self._fronts), split)
        elif turn % pace.core_every == 0 and self._fronts != self._usual_fronts:
            shape = _Shape("async")
        elif turn % pace.core_every == pace.core_every // 2 and "http" in self._fronts:
            shape = _Shape("http")
        elif self._may_have_ranks and turn % pace.ranks_every == pace.ranks_every // 4:
            shape = _Shape("async", RANKS)
        else:
            shape = _Shape(self._random.choice(self._usual_fronts))
        return shape

    def _next_on_device(self) -> _Shape:
        """The second that is drawn is costly, so that a short search meets one."""
        usual = _Shape(self._random.choice(self._usual_fronts))
        costly = [_Shape(self._random.choice(self._fronts), split) for split in self._splits]
        costly += [_Shape(front) for front in self._fronts if front not in self._usual_fronts]
        if self._pinned.get("enforce_eager") is not True:
            costly.append(usual._replace(is_as_deployed=True))
        turn, place = divmod(self._drawn_so_far, self._pace.costly_every)
        return costly[(turn + self._seed) % len(costly)] if costly and place == 2 else usual

    def _next_room(self) -> Room:
        turn = self._drawn_so_far
        # Not every time, since pinned settings may put what is wanted out of reach.
        if self.wants_tight:
            return "tight" if turn % 2 else "any"
        return _ROOMS[turn % len(_ROOMS)] if self._engine.build.has_core_process else "any"

    def _aim(self, shape: _Shape) -> tuple[str, list[str]]:
        """A model, and the features to switch on. Every other engine is left to chance."""
        weights = [_WITH_STATE if has_state(self.firsts[each]) else 1 for each in self.models]
        model = self._random.choices(self.models, weights)[0]
        given = [ASYNC_FRONT] * (shape.front != "sync") + [WORKERS] * (shape.split in _SPLITS)
        if not self._engine.build.has_core_process or not (given or self._drawn_so_far % 2):
            return model, []

        out_of_reach = {ASYNC_FRONT, WORKERS, *[PAIR] * (bool(given) or not self._may_pair)}

        def on(model: str) -> tuple[str, list[str]]:
            fitting = [
                name
                for name, feature in FEATURES.items()
                if feature.fits(self.firsts[model]) and name not in out_of_reach
            ]
            size = _AIMS_IF_COSTLY if given else _AIMS
            return model, self._combinations.choose(given, fitting, size, wants_of_all)

        def wants_of_all(names: list[str]) -> bool:
            return wants_of(names) is not None

        model, aim = max(
            map(on, self.models if given else [model]),
            key=lambda each: self._combinations.worth(each[1]),
        )
        self._combinations.note_aim(aim)
        return model, aim

    def _drawn(self) -> Setup:
        model, aim = self._aim(shape := self._next_shape())
        self.aimed_at = min(len(aim), _AIMS)
        if (model, shape) in self._unfit:
            shape = _Shape(self._usual_fronts[0])
        build, first = self._engine.build, self._first_setups[model]
        split: Settings = {shape.split: 2} if shape.split else {}
        plainest = Setup(model, shape.front, {**first.settings, **split})
        if shape.is_as_deployed:
            split = as_deployed(build) | self._pinned
            if "num_gpu_blocks_override" in split:
                split.pop(EXTENSIBLE_CACHE, None)
            plainest = plainest._replace(settings=split)
        draws = _DRAWS_IF_SPREAD if needs_own_process(plainest, build) else _DRAWS
        self.room = "tight" if "preemption" in aim else self._next_room()
        for _ in range(0 if shape.is_as_deployed else draws):
            within, profile = self._within(shape.front, model), self.firsts[model]
            leaning = Leaning(
                wants_of(aim) or {}, self._favoured, self._shunned[model], self._may_pair
            )
            settings = draw_settings(
                self._random, within, profile, self._pinned | split, self.room, leaning
            )
            if not self._why_not(drawn := Setup(model, shape.front, settings)):
                return drawn
        if reason := self._why_not(plainest):
            self._unfit.add((model, shape))
            self.notes.append(f"{model} was not searched with {shape}, as {reason}")
            return first
        return plainest

    def _why_not(self, setup: Setup) -> str | None:
        """Start it, or say why it did not."""
        features = traits(Trace((), setup.settings, front=setup.front)).keys()
        self.started_with.update(dict.fromkeys(features, 0))
        try:
            self._engine.start(setup)
        except SettingsRefused as refusal:
            self.refused[refusal.reason] += 1
            self._note_refusal(setup, refusal.reason)
            self._on_refusal(refusal)
            return str(refusal)
        except SettingUnsupported as lack:
            self._beyond_backend[setup.model].add(lack.setting)
            self.notes.append(f"{setup.model} was not searched with {lack.setting}: {lack}")
            return str(lack)
        except StartCrashed as crash:
            self._on_crash(crash)
            return str(crash)
        except Unsupported as lack:
            # A setting that nobody has tried here may need a device.
            if not (
                untried := setup.settings.keys()
                & self._engine.build.plain.new - self._pinned.keys()
            ):
                raise
            self._beyond_backend[setup.model].update(untried)
            self.notes.append(
                f"{setup.model} was not searched with {', '.join(sorted(untried))}: {lack}"
            )
            return str(lack)
        self.started_with.update(features)
        self._accepted[setup.model].update(_values_in(setup))
        return None

    def _note_refusal(self, setup: Setup, reason: str) -> None:
        """A value that is in several refusals for one reason, and has never started, is let be."""
        model = setup.model
        for name, value in sorted(_values_in(setup) - self._accepted[model]):
            if name not in SIZES and name not in self._pinned:
                self._refusals[model, name, value, reason] += 1
                if self._refusals[model, name, value, reason] == _MOST_REFUSALS:
                    self._shunned[model].add((name, value))


def _values_in(setup: Setup) -> set[tuple[str, str]]:
    return {
        (name, repr(NONE if value is None else value)) for name, value in setup.settings.items()
    }
