"""When the search generates and when it mutates, and what it learns from each example."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from random import Random

from conformance.drive.setup import Setup
from conformance.observation.profile import Profile
from conformance.run.novelty import Branch, Novelty
from conformance.search.corpus import Corpus, Entry, is_costly
from conformance.search.engines import EngineRota
from conformance.search.mutation import Mutator
from conformance.trace.model import Trace
from conformance.trace.ops import Op

# Generating alone reaches more at first. From then on, mutation has this share of the transitions.
# It begins sooner where there are changed lines to stay close to.
_WARM_UP, _WARM_UP_IF_CHANGED, _SHARE = 60_000, 6000, 0.6
# Following branches makes an example several times slower. One in so many does it: the fewest while
# that finds new ones, and then more and more.
_TRACE_EVERY, _TRACE_AT_LEAST_EVERY = 48, 120
_COSTS = {False: 1.0, True: 12.0}  # of an engine in one process, and of one in several
_OTHER_SETTINGS = 0.5  # the share of engines that differ from their parent's
# What a mutant costs its parent: by being tried, and by meeting a bug that was met before.
_USE, _REPEAT = 0.1, 1.0


class Guide:
    def __init__(
        self, random: Random, stored: Iterable[Trace], changed: Mapping[str, Collection[int]]
    ) -> None:
        self.corpus = Corpus(changed)
        self.unshared: list[Entry] = []
        self.is_mutating = False
        self._random = random
        self._warm_up = _WARM_UP_IF_CHANGED if changed else _WARM_UP
        self._stored: dict[str, list[Trace]] = {}
        for trace in stored:
            self._stored.setdefault(repr(replace(trace, ops=())), []).append(trace)
        self._as_they_are: deque[Trace] = deque()
        self._parent: Entry | None = None
        self._mutated = self._transitions = self._untraced = 0
        self._trace_every: float = _TRACE_EVERY

    def start_engine(self, rota: EngineRota) -> bool:
        """If it is mutation's turn. What an earlier run has kept is replayed first."""
        self.is_mutating = False
        if self._stored and self._mutated <= _SHARE * self._transitions:
            traces = self._stored.pop(next(iter(self._stored)))
            if self._start(rota, traces[0], varies=False):
                self._as_they_are = deque(traces)
        elif self.corpus.entries and self._mutated < _SHARE * (self._transitions - self._warm_up):
            trace = self.corpus.choose_engine(self._random, _COSTS)
            self._start(rota, trace, varies=self._random.random() < _OTHER_SETTINGS)
        return self.is_mutating

    def traces_next(self) -> bool:
        self._untraced += 1
        if is_due := self._untraced >= self._trace_every:
            self._untraced = 0
            self._trace_every = min(_TRACE_AT_LEAST_EVERY, self._trace_every + 1.5)
        return is_due

    @property
    def has_replays_left(self) -> bool:
        return bool(self._as_they_are)

    def next_operations(self, profile: Profile) -> tuple[Op, ...]:
        if self._as_they_are:
            self._parent = None
            return self._as_they_are.popleft().ops
        corpus, random = self.corpus, self._random
        self._parent = corpus.choose_parent(random)
        mutator = Mutator(random, profile, lambda: random.choice(corpus.entries).trace.ops)
        return mutator.mutated(self._parent.trace.ops)

    def learn(
        self, trace: Trace, found: Mapping[Novelty, int], transitions: int, repeats_a_bug: bool
    ) -> None:
        self._transitions += transitions
        if self.is_mutating:
            self._mutated += transitions
            if self._parent:
                self._parent.uses += _REPEAT if repeats_a_bug else _USE
        if entry := self.corpus.offer(trace, found):
            self.unshared.append(entry)
            if any(isinstance(each, Branch) for each in entry.novelties):
                self._trace_every = max(_TRACE_EVERY, 0.8 * self._trace_every)

    def _start(self, rota: EngineRota, trace: Trace, varies: bool) -> bool:
        assert trace.model
        setup = Setup(trace.model, trace.front, trace.engine)
        self.is_mutating = rota.start_like(setup, varies and not is_costly(trace))
        return self.is_mutating
